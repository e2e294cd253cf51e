"""Private. The per-layer profiler: capture, attribution and tables."""
