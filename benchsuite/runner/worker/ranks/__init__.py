"""The agent of each node, and its ranks. Each rank is a worker."""
