"""Where a run is carried out: in this process, on a private Ray, or on a cluster."""
