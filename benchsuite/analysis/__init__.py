"""Turns measurements into verdicts: whether the step time changed, when, and in which layer."""
