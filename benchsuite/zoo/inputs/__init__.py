"""Base classes for models whose inputs are images, audio or text."""
