"""Every use that the profiler makes of torch's private interfaces. Each has a test that names it if torch changes.

A pass imports only the modules that it needs, so a change in torch breaks as few passes as possible.
"""
