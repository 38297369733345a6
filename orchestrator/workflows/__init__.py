"""Workflows are what a command does, from a checked spec to a stored result."""
