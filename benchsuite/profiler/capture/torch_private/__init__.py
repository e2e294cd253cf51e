"""The profiler's uses of torch's private interfaces. `table.py` lists them, with what is lost without each."""
