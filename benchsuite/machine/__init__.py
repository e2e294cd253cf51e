"""Private. What the machine is, and what else it was doing."""
