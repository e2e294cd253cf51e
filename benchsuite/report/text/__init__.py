"""Results, plans and comparisons as text for a terminal."""
