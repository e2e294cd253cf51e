"""Plans many runs, and executes them on this machine or on Slurm."""
