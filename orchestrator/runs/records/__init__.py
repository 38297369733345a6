"""The JSON records of a run folder. A field may be added, with a default; none may change."""
