"""Turns a source of images into cached pixels, splits and batches."""
