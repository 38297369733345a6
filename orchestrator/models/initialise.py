"""Keeps an earlier import path working."""

from orchestrator.models.build import initialise as initialise
