"""The spec: its sections, its YAML form and its search space."""
