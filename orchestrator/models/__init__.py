"""From a list of layers to shapes, modules and first weights."""
