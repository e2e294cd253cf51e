"""Follows the work of a step that belongs to no layer."""
