"""The example specs, which ship in the package."""

from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.spec.base import suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def list_examples() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.yaml"))


def example(name: str) -> str:
    """The text of one."""
    if (name := name.removesuffix(".yaml")) not in list_examples():
        raise InputError(f"there is no example '{name}'; {suggest(name, list_examples())}")
    return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")
