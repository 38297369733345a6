"""The entry point of the command line."""

import os
import signal
import sys
from pathlib import Path

from orchestrator.errors import InputError, RunError, printable
from orchestrator.startup import collect_garbage_rarely, exiting_quickly

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@exiting_quickly()
def main() -> None:
    """Runs a command, and turns errors and signals into a short message and an exit status."""
    # Schedulers and containers stop a job with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collect_garbage_rarely()
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115  (it may be closed)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from orchestrator.cli.app import app  # Here, so that Ctrl-C during imports is handled.

        app(prog_name="orchestrator")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except MemoryError:
        print("error: this machine ran out of memory", file=sys.stderr)
        sys.exit(FAILED)
    except (InputError, RunError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
