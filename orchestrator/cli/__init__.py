"""The commands: parse the arguments, call the API, show the answer."""
