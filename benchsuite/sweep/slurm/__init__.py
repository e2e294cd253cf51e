"""Runs a sweep as Slurm job arrays."""
