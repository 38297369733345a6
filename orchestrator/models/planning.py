"""Keeps an earlier import path working."""

from orchestrator.models.plan import plan_model as plan_model
