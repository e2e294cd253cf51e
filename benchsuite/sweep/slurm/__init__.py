"""Private. Sweeps as Slurm job arrays."""
