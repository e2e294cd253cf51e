"""Chooses the baseline of new results, and compares them with it."""
