"""All use of Ray: Train, Tune, the Jobs API and the private Ray of a single machine."""
