"""Output code that several commands share."""
