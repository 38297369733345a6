"""Provides local and remote paths, atomic writes, and locks."""
