"""Keeps an earlier import path working."""

from orchestrator.spec.space import spec_at as spec_at
