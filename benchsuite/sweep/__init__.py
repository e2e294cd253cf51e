"""Private. Plans of many runs, and their execution here or on Slurm."""
