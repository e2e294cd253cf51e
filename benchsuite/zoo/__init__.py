"""Defines the base classes of models, finds models by name, and loads their weights and data."""
