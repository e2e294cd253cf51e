"""Finds the settings that make a run faster, and proves the gain."""
