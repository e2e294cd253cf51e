"""Watches a running step, with hooks on torch and with Kineto."""
