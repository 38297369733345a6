"""Launchers decide where a run trains: in this process, on a private Ray, or on a cluster."""
