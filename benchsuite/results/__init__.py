"""Private. Typed records and their store. The records are plain dataclasses, so that workers can use them."""
