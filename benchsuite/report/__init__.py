"""Private. Results as text."""
