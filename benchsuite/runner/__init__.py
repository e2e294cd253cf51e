"""Private. Worker processes, the timing loop, and the making of a result."""
