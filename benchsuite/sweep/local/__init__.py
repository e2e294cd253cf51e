"""Runs a sweep on this machine."""
