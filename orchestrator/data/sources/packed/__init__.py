"""Reads pictures that are packed into larger files: Parquet, WebDataset shards and archives."""
