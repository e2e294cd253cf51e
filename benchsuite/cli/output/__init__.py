"""What several commands print or write."""
