"""The interfaces of four older profilers, as adapters over this one. docs/other-tools.md describes them."""
