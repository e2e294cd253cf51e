"""Finds the changes in many stored runs."""
