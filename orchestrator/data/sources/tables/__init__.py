"""Reads tables that have a row for each image. Start with `reader`."""
