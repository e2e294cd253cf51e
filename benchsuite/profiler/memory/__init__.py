"""What is alive in memory, by kind and by layer. A trace fills the blocks for a profile, and the `Ledger` otherwise."""
