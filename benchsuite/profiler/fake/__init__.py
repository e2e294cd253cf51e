"""Runs a step on tensors that have shapes and no memory, to predict what a real device would hold."""
