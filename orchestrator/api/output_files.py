"""Lets a command overwrite its own earlier output, but no other file."""

import csv
import io
import mmap
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.storage.locations import Location, on_disk

# Every release has written these bytes into its files, and neither export format compresses them.
# Looking for them avoids loading the file, which for .pt2 could execute code.
_SIGNATURES = {
    "a report": (
        b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"
    ),
    "an export": b"float32 (batch, channel, height, width); ",
    "a review page": b"<p>Tick the pictures to leave out",
    "a per-image file": b"path,split,label,prediction,confidence",
}


def require_replaceable_page(target: Location, kind: str) -> None:
    """Does what `require_replaceable` does, for a file whose name must end in .html."""
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"the name of {kind} must end in .html, but it is {target}")
    require_replaceable(target, kind)


def require_replaceable(target: Location, kind: str, option: str = "--out") -> None:
    """Refuses a target that exists, unless it is empty or is our own output of this kind."""
    try:
        if not target.exists():
            return
        with on_disk(target) as file:
            if file.is_file() and (not file.stat().st_size or _holds(file, _SIGNATURES[kind])):
                return
    except OSError as error:
        raise InputError(f"cannot read {target}: {error.strerror or error}") from None
    advice = f"move it, or choose another name with {option}"
    raise InputError(f"{target} exists and is not {kind} that orchestrator wrote; {advice}")


def require_unedited(target: Location, new_table: str) -> None:
    """Refuses to replace a per-image file whose columns, images or labels someone has changed."""

    def given(table: str) -> list[list[str]]:
        header, *rows = csv.reader(io.StringIO(table))
        return [header, *(row[: header.index("prediction")] for row in rows)]

    earlier = target.read_bytes().decode(errors="replace") if target.exists() else ""
    if earlier and (
        not earlier.startswith(new_table.partition("\n")[0]) or given(earlier) != given(new_table)
    ):
        raise InputError(
            f"{target} has other images or columns, or has been edited; move it, or choose "
            f"another name with --per-image"
        )


def _holds(file: Path, signature: bytes) -> bool:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(signature) >= 0
