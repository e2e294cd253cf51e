"""A document is a list of sections with facts, tables and charts. `text`, `markdown` and `html` each write one.

It needs only the standard library, because the profiler prints tables in workers and in users' processes.
"""
