"""Compares two runs: stored ones, or interleaved ones."""
