"""Finds performance problems in a profile. Each finding has evidence, a possible saving, and a command to test it."""
