"""Has a reader for each kind of source. `reading.py` picks the one that a spec names."""
