"""The records of results, and their storage. The records are plain dataclasses, so that workers can use them."""
