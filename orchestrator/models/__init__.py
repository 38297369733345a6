"""Plans and builds networks: lists of layers, backbones and custom modules."""
