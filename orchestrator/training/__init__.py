"""Trains a model in plain PyTorch. Start with `trainer`, which has the loop."""
