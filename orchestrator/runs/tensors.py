"""Weights and checkpoints as safetensors files, so that loading one never runs code."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from orchestrator.errors import InputError
from orchestrator.locations import Location, on_disk
from orchestrator.runs.files import replacing

if TYPE_CHECKING:
    from torch import Tensor


def write_tensors(
    path: Location, tensors: Mapping[str, "Tensor"], metadata: dict[str, str]
) -> None:
    from safetensors.torch import save_file

    with replacing(path) as draft:
        try:
            save_file(dict(tensors), draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        # safetensors makes its files private, whatever the user's umask says.
        if draft.parent == path.parent:
            draft.chmod(draft.parent.stat().st_mode & 0o666)


def read_tensors(path: Location) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """Returns the tensors and the file's metadata."""
    try:
        with on_disk(path) as local, safe_open(local, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or missing: {error}") from None
