"""This package holds all use of Ray: Train, Tune, the Jobs API and the private local Ray."""
