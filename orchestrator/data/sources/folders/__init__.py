"""Reads folders of pictures. Start with `reader`, which decides where the labels are."""
