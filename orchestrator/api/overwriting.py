"""A report or an export may replace an earlier one, but no other file."""

import mmap
from pathlib import Path
from typing import Literal

from orchestrator.errors import InputError
from orchestrator.storage.locations import Location, on_disk

Output = Literal["a report", "an export"]

# Every release has written these bytes into its files, and neither export format compresses them.
# Looking for them avoids loading the file, which for .pt2 could execute code.
_SIGNATURES: dict[Output, bytes] = {
    "a report": (
        b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"
    ),
    "an export": b"float32 (batch, channel, height, width); grey or RGB",
}


def require_replaceable(target: Location, kind: Output) -> None:
    """Refuses a target that exists, unless it is empty or is our own output of this kind."""
    try:
        if not target.exists():
            return
        with on_disk(target) as file:
            if file.is_file() and _is_empty_or_holds(file, _SIGNATURES[kind]):
                return
    except OSError as error:
        raise InputError(f"cannot read {target}: {error.strerror or error}") from None
    raise InputError(
        f"{target} exists and is not {kind} that orchestrator wrote; move it, or choose another "
        f"name with --out"
    )


def _is_empty_or_holds(file: Path, signature: bytes) -> bool:
    if not file.stat().st_size:
        return True
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(signature) >= 0
