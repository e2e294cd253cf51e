"""Makes a profile from a trace that torch.profiler wrote. It imports no torch."""
