"""Reads a model's metadata, and downloads, installs and loads its weights and data."""
