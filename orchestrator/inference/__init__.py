"""Using the model that a run stored."""
