"""From a source to decoded arrays, splits and batches."""
