"""Writes the metrics of a run to the places where people read them."""
