"""Prints what `doctor` finds."""

from orchestrator.reporting.console import TextConsole, counted, duration
from orchestrator.runs.records.doctor import Check, Checkup

_NAME_WIDTH = 15


def show_check(console: TextConsole, check: Check) -> None:
    """Prints one check, and under a failed one its fix."""
    verdict = ("failed  ", "red") if check.fix else ("ok      ", "green")
    console.say(verdict, (check.name.ljust(_NAME_WIDTH), "bold"), check.found)
    if check.fix:
        console.say(" " * len(verdict[0]), "Fix:".ljust(_NAME_WIDTH), check.fix)


def show_verdict(console: TextConsole, checkup: Checkup) -> None:
    """Prints the versions, and how many checks failed."""
    console.line()
    console.say(", ".join(map(" ".join, checkup.versions.items())), wrap=True)
    failed = sum(bool(check.fix) for check in checkup.checks)
    verdict = f"{counted(failed, 'check')} failed" if failed else "All checks passed"
    console.say((verdict, "bold"), f" in {duration(checkup.seconds)}.")
