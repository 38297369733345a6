"""Defines how tables spell true and false."""

from collections.abc import Iterable, Mapping

FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False),
}
# CelebA and others write -1 for false. Beside 0 it means "unknown", so the two do not mix.
_SIGNED_FLAGS = {"1": True, "1.0": True, "-1": False, "-1.0": False}


def flag_meanings(values: Iterable[str]) -> Mapping[str, bool] | None:
    """Reads each value as true or false, or returns None if they are not all flags."""
    distinct = set(values)
    for spellings in (FLAGS, _SIGNED_FLAGS):
        if all(value.lower() in spellings for value in distinct):
            return {value: spellings[value.lower()] for value in distinct}
    return None
