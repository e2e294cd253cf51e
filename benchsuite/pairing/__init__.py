"""Measures one version against another in pairs: for `ab`, for a run with a baseline, and for `bisect`."""
