"""The base class of every record, and the shape of an image."""

from pydantic import BaseModel, ConfigDict

Shape = tuple[int, ...]


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
