"""The model contract, the registry, and weights and data. Only the names that docs/models.md lists are public."""
