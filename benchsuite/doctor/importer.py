"""Imports each given library and prints one line of JSON about it. It runs as a script in a separate process."""

import json
import os
import sys
from importlib import import_module
from typing import Any


def _facts(name: str) -> dict[str, Any]:
    try:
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
