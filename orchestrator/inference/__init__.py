"""Uses the model that a run stored: to predict, to evaluate and to export."""
