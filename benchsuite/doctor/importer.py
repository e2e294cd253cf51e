"""Imports each given library and prints one line of JSON about it. It runs as a script in a separate process.

The argument PRIVATE_NAMES is not a library. It checks the table of torch's private names.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

PRIVATE_NAMES = "private-names"


def _private_names() -> dict[str, Any]:
    sys.path.insert(0, str(Path(__file__).parents[2]))  # A checkout need not be installed.
    from benchsuite.profiler.capture.torch_private.table import TABLE

    names = {name for row in TABLE for name in row.names}
    return {"count": len(names), "losses": [row.describe_loss() for row in TABLE if not row.is_available]}


def _facts(name: str) -> dict[str, Any]:
    try:
        if name == PRIVATE_NAMES:
            return _private_names()
        library = import_module(name)
        if name == "transformers":  # It imports almost nothing until a class is used.
            _ = library.PreTrainedModel
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
        return {"error": summary, "message": f"{error} {error.__cause__}"}
    if name != "torch":
        return {}
    return {"threads": library.get_num_threads(), "cuda": library.version.cuda, "gpu": library.cuda.is_available()}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # A library may print.
        for argument in sys.argv[1:]:
            answers.write(json.dumps(_facts(argument)) + "\n")
