"""Local and remote paths, files that are replaced whole, and locks."""
