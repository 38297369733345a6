"""What differs between training on a CPU and on a GPU."""
