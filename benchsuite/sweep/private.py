"""The secrets that a sweep's runs need. Only the owner can read them, and they go once no run can need them."""

import os
from contextlib import suppress
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.masking import LEFT_OUT, has_secret, masked
from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import masked_plan


def check_secrets_are_known(folder: SweepFolder) -> None:
    if LEFT_OUT in repr(
        (folder.plan.slurm, [(entry.spec, entry.ab and entry.ab.a.spec) for entry in folder.plan.entries])
    ):
        raise UsageError(
            f"The runs of {folder.path} need a secret, which was removed or is another user's. Start a new sweep."
        )


def without_secrets(name: str, content: bytes) -> bytes | None:
    """What to keep of a sweep's file, by its path in the folder."""
    text = os.fsdecode(content)
    if name.startswith("code/user/"):
        return None if has_secret(text, is_python=name.endswith(".py")) else content
    is_text = name.startswith("slurm/") and name.endswith((".sh", ".out", ".log", "backlog"))
    return os.fsencode(masked(text)) if is_text else content


def forget_secrets(folder: SweepFolder) -> None:
    """A copy of the user's file that has a secret becomes a link to that file."""
    tops = [folder.user_code] if folder.code_list.exists() else []
    if folder.private_plan.exists():
        masked_plan(folder.plan)  # From now on, this process knows the plan's secrets in any text.
        tops.append(folder.slurm)
    paths = (Path(parent, name) for top in tops for parent, _, names in os.walk(top) for name in names)
    for path in (path for path in paths if not path.is_symlink()):
        with suppress(OSError):  # It is another user's sweep.
            if (kept := without_secrets(str(path.relative_to(folder.path)), content := path.read_bytes())) is None:
                path.unlink()
                path.symlink_to("/" / path.relative_to(folder.user_code))
            elif kept != content:
                write_atomically(path, kept)
    with suppress(OSError):
        folder.private_plan.unlink()
