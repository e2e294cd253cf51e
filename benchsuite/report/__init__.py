"""Presents results and comparisons as terminal text, an HTML page, or files for other tools."""
