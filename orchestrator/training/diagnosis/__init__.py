"""Notices a run that does not learn, and says which value of the spec to change."""
