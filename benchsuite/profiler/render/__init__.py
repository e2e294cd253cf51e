"""A profile as text, HTML and trace files."""
