"""The training engine, in plain PyTorch."""
