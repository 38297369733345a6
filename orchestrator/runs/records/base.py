"""The base class of every record, and the shape of an image."""

from pydantic import BaseModel, ConfigDict

from orchestrator.spec.model import Shape


def format_shape(shape: Shape) -> str:
    """Formats a shape as 3x32x32."""
    return "x".join(map(str, shape))


class Record(BaseModel):
    """An immutable Pydantic model. Its validator is built on first use, for start-up time."""

    model_config = ConfigDict(frozen=True, defer_build=True)
