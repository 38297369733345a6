"""Writes the report, which is one HTML file that needs no other."""
