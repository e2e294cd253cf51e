"""Asks a library where a model's weights are. This imports torch, so it runs in a separate process."""

import json
import os
import subprocess
import sys
from importlib import import_module

from benchsuite.errors import BenchsuiteError, one_line
from benchsuite.machine import libraries
from benchsuite.zoo.assets import PACKAGE
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.hooks import Needs


def look_up(name: str) -> Needs:
    pins.split(name, may_be_local=False)
    if too_old := next(libraries.unmet(name, pins.metadata_of(name).requirements), None):
        raise BenchsuiteError(too_old.text)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, name],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise BenchsuiteError("".join(done.stderr.strip().splitlines()[-1:]) or f"The lookup of {name} crashed.")
    return pins.needs_from(json.loads(done.stdout.splitlines()[-1]))


def _answer(name: str) -> None:
    library, model = pins.split(name)
    try:
        needs = import_module(f"benchsuite.zoo.named.{library}").look_up(model)
    except BenchsuiteError as error:
        sys.exit(str(error))
    except Exception as error:  # A network error, or a config that the library cannot use.
        sys.exit(f"{name} cannot be looked up: {one_line(error)}")
    sys.stdout.write(f"\n{json.dumps(pins.pin_of(needs))}\n")


if __name__ == "__main__":
    _answer(sys.argv[1])
