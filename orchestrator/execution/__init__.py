"""Where training happens: in this process, on Ray Train or on Ray Tune."""
