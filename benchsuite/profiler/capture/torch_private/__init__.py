"""All the profiler's uses of torch's private interfaces. If torch changes one, a test names it.

A pass imports only the modules that it needs, so a change in torch breaks as few passes as possible.
"""
