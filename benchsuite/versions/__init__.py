"""Keeps the code and the packages that a run used, and makes other versions ready to run."""
