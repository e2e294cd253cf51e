"""Prints a rate beside its target."""

from helpers.pairs import verdict


def rate(what, hits, *, least=None, most=None):
    hits = list(hits)
    if not hits:
        return print(f"  {what}: no trial")
    share, target = sum(hits) / len(hits), ""
    if least is not None:
        target = f"  (at least {least:.0%}: {verdict(what, share >= least)})"
    if most is not None:
        target = f"  (at most {most:.0%}: {verdict(what, share <= most)})"
    return print(f"  {what}: {sum(hits)} of {len(hits)}, {share:.0%}{target}")
