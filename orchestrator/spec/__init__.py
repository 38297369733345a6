"""Declares, reads and checks the YAML spec. It imports neither PyTorch nor Ray."""
