"""Keeps an earlier import path working."""

from orchestrator.spec.loading import example as example
from orchestrator.spec.loading import list_examples as list_examples
