"""Findings drawn from one profile, each with its evidence, the most that it could save, and a way to test it."""
