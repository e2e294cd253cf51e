"""`benchsuite import`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchsuite.cli.flags.files import results_dir, with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import destination
from benchsuite.errors import UsageError
from benchsuite.masking import masked_variables
from benchsuite.settings.table import SETTINGS, Setting
from benchsuite.settings.values import whole

EXAMPLES = """
    import trace.json.gz
    import traces/
    import before.pt.trace.json --json old.json
"""
FLAGS = common(
    Setting("trace", "a .json or .json.gz file that torch.profiler wrote, or a folder with one for each rank", "TRACE"),
    Setting("--name", "the model's name in the result (default: the file's name)", "NAME"),
    Setting("--steps", "the number of steps, if the trace does not mark them", "N", whole(1, 10**6)),
    Setting("--bs --batch-size", "the samples in a step of one rank, for the throughput", "N", whole(1, 10**9)),
    SETTINGS["tag"],
    SETTINGS["results_dir"],
    SETTINGS["json"],
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("import", "TRACE [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    path, json_file = Path(flags["trace"]).expanduser(), destination(flags.get("json"))
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"There is no file {path}.")
    settings = with_site({name: flags[name] for name in ("results_dir", "tag") if name in flags})

    from benchsuite.report.text.run import run_text
    from benchsuite.results import store
    from benchsuite.sweep.imported_traces import of_file, of_folder
    from benchsuite.sweep.saved_profiles import store_alone

    name = flags.get("name") or path.absolute().name
    result = (of_folder if path.is_dir() else of_file)(path, name, flags.get("steps"), flags.get("bs"))
    result = replace(result, tags=masked_variables(settings.get("tag", {})))
    file = store_alone(result, results_dir(settings))
    if json_file:
        store.export(json_file, [result])
    print(f"{run_text(result)}\n\nResult: {file}")
    return 0
