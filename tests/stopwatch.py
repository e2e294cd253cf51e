"""Bounds for times that no fake clock can give, such as Kineto's and cProfile's."""

import time


class Stopwatch:
    """Times calls from outside. A stall of the machine then moves the upper bound with the measured time."""

    longest_ms = 0

    def __call__(self, function, *arguments):
        start = time.perf_counter()
        value = function(*arguments)
        self.longest_ms = max(self.longest_ms, 1000 * (time.perf_counter() - start))
        return value

    def allows(self, measured_ms, slept_ms):
        """Whether a call that sleeps can have taken that time. Two clocks may differ a little."""
        return 0.99 * slept_ms <= measured_ms <= 1.01 * self.longest_ms
