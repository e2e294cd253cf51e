"""Runs the checks of `benchsuite doctor`: load, libraries, assets, Slurm and timing noise."""
