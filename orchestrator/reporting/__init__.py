"""What a person sees, all of it read from a run folder."""
