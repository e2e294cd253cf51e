"""Training on several ranks, and the benchmark of their collectives."""
