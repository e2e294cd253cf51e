"""Measures the time, FLOPs and memory of each layer of a model, and presents the results."""
