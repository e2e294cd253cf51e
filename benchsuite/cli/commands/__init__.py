"""One file for each command. Each has a `main` that takes the arguments and returns the exit status."""
