"""Reports as Markdown, CSV and TorchBench's metrics file."""
