"""Private. The checks of `benchsuite doctor` that a run does not make for itself."""
