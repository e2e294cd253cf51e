"""Parses durations in Slurm's formats."""

import re

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(text: str) -> int | None:
    """Slurm's forms (M, M:S, H:M:S, D-H, D-H:M, D-H:M:S), or a number with s, m, h or d. None for anything else."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", text):
        return round(float(match[1]) * _UNITS_S[match[2]])
    if not (match := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
