"""Runs a user's script inside a worker, one step at a time."""
