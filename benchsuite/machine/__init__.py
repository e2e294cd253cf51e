"""Describes the machine, and detects other work or throttling that disturbs a measurement."""
