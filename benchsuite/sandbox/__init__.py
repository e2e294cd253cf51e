"""Keeps the user's code from changing the user's files. It needs only the standard library.

`process.enter` is where to start. Writes that Python can see go to an overlay, and the kernel refuses the others.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """`allowed` has the absolute paths of --allow-writes, and `own` those that benchsuite itself writes to.

    `variables` names those that the user set with --env. Ranks on several nodes keep their overlay in `shared_folder`.
    `other_versions` has the files that are read from another place, or that seem not to exist if that is None.
    """

    allowed: list[str] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    shared_folder: str | None = None
    other_versions: dict[str, str | None] = field(default_factory=dict)
