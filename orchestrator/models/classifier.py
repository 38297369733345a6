"""Keeps an earlier import path working."""

from orchestrator.models.build import Classifier as Classifier
