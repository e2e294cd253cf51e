"""Runs a model in worker processes, times its steps and builds the result."""
