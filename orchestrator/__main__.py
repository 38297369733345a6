"""Runs the command line, for `python -m orchestrator`."""

from orchestrator.cli.main import main

main()
