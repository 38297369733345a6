"""Decides which trials a search trains, and when they stop."""
