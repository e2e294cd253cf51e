"""Base classes that a few models of the zoo share."""
