"""Adapters with the APIs of four older profilers. See docs/other-tools.md."""
