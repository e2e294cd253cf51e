"""Reads flags and TOML files, and turns them into runs."""
