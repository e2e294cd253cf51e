"""Runs the checks of `benchsuite doctor`: load, libraries, torch's private names, assets, Slurm and timing noise."""
