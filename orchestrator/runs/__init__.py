"""The run folder, which is the only record of a run, and what can be worked out from it."""
