"""Runs a model's folder that was written for TorchBench."""
