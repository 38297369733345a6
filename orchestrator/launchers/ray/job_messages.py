"""Keeps a name that has moved to `launchers.jobs` importable from here."""

from orchestrator.launchers.jobs import STORAGE_VARIABLE as STORAGE_VARIABLE
