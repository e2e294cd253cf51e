"""Private. From measurements to verdicts: did the step change, when, and in which layer."""
