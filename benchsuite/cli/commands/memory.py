"""`benchsuite memory`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from benchsuite.cli.flags.aliases import spelled_out, with_module, with_script_args
from benchsuite.cli.flags.files import merged, results_dir, with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import destination
from benchsuite.results.atomic import write_output
from benchsuite.settings import values
from benchsuite.settings.table import MEASURING, SETTINGS, WORK, WORKERS, Setting

EXAMPLES = """
    memory resnet50 -d cuda -t train --bs 256
    memory hf:openai-community/gpt2 -d cuda -t train --bs 32 --limit 16GB
    memory train.py -d cuda --limit 24GB -- --batch-size 64
"""
_GROUPS = {
    "what to predict (separate values with commas; -d cuda needs no GPU)": [
        *(SETTINGS[name] for name in ("models", "module", "all", "suite", "skip")),
        *(setting.but(common=True) if setting.name == "seq_len" else setting for setting in WORK),
        *(setting.but(common=False) for setting in WORKERS),
    ],
    "flags of `run` that change no prediction": [setting.but(common=False) for setting in MEASURING],
    "output": [
        *common(
            Setting("--limit", "find the largest batch, and remedies, for so much memory", "SIZE", values.size),
            SETTINGS["json"].but("also write the list of predictions to this file"),
        ),
        SETTINGS["results_dir"].but("where the log of a failure is kept (default: results)"),
    ],
}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("memory", "MODEL ... [flags] [-- ARGS]", EXAMPLES, _GROUPS)
    flags = with_module(parser.read(list(spelled_out(with_script_args(arguments)))))
    limit_bytes, given = flags.pop("limit", None), merged({}, flags)
    settings, json_file = with_site(given), destination(flags.get("json"))

    from benchsuite.cli.output.comparisons import warn
    from benchsuite.report.text.memory import limit_text, prediction_text
    from benchsuite.sweep.predictions import Failure, predict_entries

    predictions, has_failed = [], False
    for found in predict_entries(
        settings, given, limit_bytes, results_dir(settings), lambda each: print(prediction_text(each), end="\n\n")
    ):
        if isinstance(found, Failure):
            has_failed = True
            warn(f"{found.label}: {found.cause}")
            continue
        prediction, why_no_batch = found
        predictions.append(prediction)
        if limit_bytes:
            print(limit_text(prediction, why_no_batch), end="\n\n")
    if json_file and predictions:
        write_output(json_file, json.dumps(list(map(asdict, predictions)), indent=1).encode())
    return int(has_failed)
