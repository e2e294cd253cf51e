"""Queries on a finished profile, live or stored. They need only the standard library."""
