"""Each source finds its files, and says which images and labels they hold."""
