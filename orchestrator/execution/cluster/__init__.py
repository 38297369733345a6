"""Runs on a Ray cluster: `jobs` is the user's side, and `site` is the head's."""
