"""Runs a program that reports on the machine. The program may be missing."""

import subprocess

TIMEOUT_S = 20


def answer_of(*command: str) -> str | None:
    """What the command prints, or None if it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
