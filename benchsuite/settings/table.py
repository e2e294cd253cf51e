"""The table of settings: every flag of `run`. Other commands take the rows that they share with it.

A setting whose name is a field of `RunSpec` or `SlurmOptions` is copied to that record, which defines its default.
In the help, `{default}` stands for that default.
"""

from argparse import BooleanOptionalAction
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from benchsuite.profiler.passes import PASSES
from benchsuite.profiler.query.options import View
from benchsuite.profiler.render.exports import FORMATS
from benchsuite.results.comparison import FAIL_ON, THRESHOLD, Regression
from benchsuite.results.spec import BackendName, CompileMode, Parallel, Precision, Quantization, Test, TorchBenchLine
from benchsuite.settings import values
from benchsuite.settings.values import amount, one_of, seconds, several, supported, whole

# A flag with no value, and one that also has a --no- form.
SWITCH, ON_OFF = "store_true", BooleanOptionalAction
# The values that were given, by the names of their settings.
Settings = dict[str, Any]
# What comparisons do if two runs differ in a setting. "work": the runs are not compared. "speed": they are compared,
# but a history and a baseline treat them as separate series. "listed": the difference is only shown.
Role = Literal["work", "speed", "listed"]


@dataclass(frozen=True)
class Setting:
    """`flags` looks like "-d --device", or names a positional argument. Each long flag is also a TOML key."""

    flags: str
    help: str
    # The placeholder for its value in the help, and the function that reads the value.
    metavar: str | None = None
    parse: Callable[[str], Any] | None = None
    _: KW_ONLY
    # As in argparse.
    action: Any = None
    nargs: str | None = None
    dest: str | None = None
    # Whether --help shows it. --help-all shows every flag.
    common: bool = False
    role: Role | None = None
    # The values that it gives to other settings.
    implies: Mapping[str, object] = field(default_factory=dict)
    # If its value is a path: the words that are not paths. In a TOML file, a path is relative to that file.
    path_unless: tuple[str, ...] | None = None
    in_files: bool = True
    # Whether its values are NAME=VALUE pairs. Pairs from several files and flags are merged.
    pairs: bool = False

    @property
    def long_flags(self) -> list[str]:
        return [flag for flag in self.flags.split() if flag.startswith("--")]

    @property
    def flag(self) -> str:
        return (self.long_flags or [self.flags])[0]

    @property
    def name(self) -> str:
        """Its key in `Settings`, and its field in `RunSpec` or `SlurmOptions` if it has one."""
        return self.dest or self.flag.removeprefix("--").replace("-", "_")

    def relative_to(self, folder: Path, value: Any) -> Any:
        """Start its paths in `folder`. Those in a file start there, because cron may run the command anywhere."""
        if self.metavar == "MODEL":
            return [str(folder / Path(name).expanduser()) if ".py:" in f"{name}:" else name for name in value]
        if self.path_unless is None or not value or value in self.path_unless:
            return value
        if isinstance(value, list):
            return [str(folder / Path(path).expanduser()) for path in value]
        return str(folder / Path(value).expanduser())

    def but(self, help: str | None = None, **changes: Any) -> Self:
        """The same flag for another command."""
        return replace(self, help=help or self.help, **changes)


MODEL_HELP = "a zoo model, timm:NAME, torchvision:NAME, hf:REPO, FILE.py:FUNCTION or SCRIPT.py"
_PRECISIONS, _MODES, _LINES, _VIEWS = map(get_args, (Precision, CompileMode, TorchBenchLine, View))
_SOURCES = ("auto", "pretrained", "random", "standard", "synthetic")
_BACKENDS = ("eager", *get_args(BackendName))
_COMPILE = {"compile": True}
_INDUCTOR = {"compile": True, "backend": ["inductor"]}
# The back ends by their names in torch.compile.
DYNAMO_BACKENDS = {"inductor": "inductor", "cudagraphs": "cudagraph", "aot_eager": "aot_eager"}

# fmt: off
MODELS = (
    Setting("models", MODEL_HELP, "MODEL", nargs="*", common=True),
    Setting("-m --module", "run a module as a script, as `python -m` does", "MODULE", values.module, in_files=False),
    Setting("--all", "every model of the zoo, in eval and train", action=SWITCH, common=True),
    Setting("--suite", "smoke, core, large, or a domain; in eval and train", "NAME", common=True),
    Setting("--skip", "leave these models out", "MODEL", nargs="+", action="extend"),
    Setting("--sweep", "read models and flags from a TOML file", "FILE", in_files=False),
    Setting("--label", "the benchmark's name, which stays when its file or its arguments change", "NAME", values.label,
            dest="benchmark"),
    Setting("--list", "list the models, and run nothing", action=SWITCH, in_files=False, common=True),
)
# The two sides of `ab` can differ in the settings of WORK and WORKERS.
WORK = (
    Setting("-d --device", "cpu (default), cuda, cuda:N, xpu or mps", "D", several(values.device), common=True),
    Setting("-t --test", "eval (default) or train", "T", several(one_of(get_args(Test))),
            common=True),
    Setting("--bs --batch-size", "batch size, or auto for the largest that fits", "N", several(values.batch_size),
            common=True),
    Setting("--precision", f"{', '.join(_PRECISIONS)} (default: torch_default on CUDA, and fp32 elsewhere)", "P",
            several(one_of(_PRECISIONS)), role="work", common=True),
    Setting("--amp", "the same as --precision amp", action=SWITCH, implies={"precision": ["amp"]}),
    Setting("--compile", "use torch.compile; you can add a mode, as in --compile max-autotune", action=ON_OFF,
            role="speed", common=True),
    Setting("--channels-last", "use the channels-last memory format", action=ON_OFF, role="speed"),
    Setting("--compile-mode --inductor-compile-mode", ", ".join(_MODES), "MODE", one_of(_MODES), role="speed",
            implies=_COMPILE),
    Setting("--backend", f"{', '.join(_BACKENDS)} (default: eager, or inductor with --compile)", "NAME",
            several(supported(_BACKENDS)), role="speed", implies=_COMPILE),
    Setting("--quantize", f"for eval: {', '.join(get_args(Quantization))}", "Q",
            several(one_of(get_args(Quantization))), role="work"),
    Setting("--seq-len", "tokens in each sample, or in the prompt", "N", several(whole(1, 2**24)), role="work"),
    Setting("--new-tokens", "tokens to generate", "N", several(whole(1, 2**24)), role="work"),
    Setting("--dynamic-shapes", "compile for inputs of any shape", action=SWITCH, role="speed", implies=_COMPILE),
    Setting("--compile-blocks", "compile each repeated block instead of the whole model, which takes less time",
            action=SWITCH, role="speed", implies=_COMPILE),
    Setting("--freeze", "for eval: compile with the weights as constants", action=SWITCH, role="speed",
            implies=_COMPILE),
    Setting("--fused-optimizer", "make Adam, AdamW, SGD and Adagrad with fused=True", action=SWITCH, role="speed"),
    Setting("--loader-workers", "give each DataLoader N workers", "N", whole(0, 4096), role="speed"),
    Setting("--pin-memory", "let each DataLoader pin its batches", action=SWITCH, role="speed"),
    Setting("--cudnn-benchmark", "let cuDNN choose its algorithms by timing them", action=SWITCH, role="speed"),
    Setting("--inductor", "the same as --compile", action=SWITCH, implies=_INDUCTOR),
    Setting("--torchdynamo", f"like --backend, with torch's names: {', '.join(DYNAMO_BACKENDS)}", "NAME",
            supported(list(DYNAMO_BACKENDS)), implies=_COMPILE),
    Setting("--ranks", "train on N ranks in all, with torch.distributed; --bs is for each rank", "N",
            several(whole(1, 2**16)), role="work", common=True),
    Setting("--nodes", "spread the ranks over N nodes of a Slurm cluster", "N", whole(1, 2**16), role="speed"),
    Setting("--parallel", "how the ranks share the model: ddp (default) or fsdp", "P",
            several(one_of(get_args(Parallel))), role="speed"),
    Setting("--weights", "pretrained, random, or a checkpoint as PATH or PATH:PLACE (default: pretrained if they are"
            " installed)", "W", path_unless=_SOURCES),
    Setting("--data", "standard, synthetic, or a path to your images, audio or text (default: standard if it is"
            " installed)", "D", path_unless=_SOURCES),
    Setting("--seed", "seed for random weights and for choosing data (default: {default})", "N", whole(0, 2**32),
            role="listed"),
    Setting("--models-dir", "a folder of your own models, added to the zoo", "DIR", path_unless=()),
    Setting("--script-args", "an argument for the script; all words after `--` are such arguments", "WORD",
            action="append", role="speed"),
)
WORKERS = (
    Setting("--warmup", "steps to run before measuring (default: until the times are steady)", "N", whole(0, 10**6)),
    Setting("--threads", "CPU threads (default: torch's choice)", "N", several(whole(1, 4096)), role="speed",
            common=True),
    Setting("--timeout", "time limit of each run in seconds (default: {default})", "S", seconds, dest="timeout_s"),
    Setting("--env", "set an environment variable for the workers", "NAME=VALUE", values.variable, action="append",
            pairs=True, role="speed"),
    Setting("--python", "measure with this Python or virtual environment, which needs torch but not benchsuite", "PATH",
            values.line, dest="interpreter", role="speed", path_unless=()),
    Setting("--allow-writes", "keep what your code writes under this path; you can repeat this flag", "PATH",
            values.line, action="append", path_unless=()),
)
MEASURING = (
    Setting("--processes", "how many processes measure, one after another (default: 3, or 4 if they are short)", "N",
            whole(1, 1000)),
    Setting("--steps", "steps per process (default: as many as the time allows)", "N", whole(1, 10**6)),
    Setting("--budget", "measure for up to this many seconds in each process (default: about 0.4; 5 for a script)", "S",
            seconds, dest="budget_s"),
    Setting("--profile", "layers are timed by default; --profile adds operators and a trace; --no-profile times only"
            " the whole step", action=ON_OFF, common=True),
    *(Setting(f"--{each.name.replace('_', '-')}", each.help, action=SWITCH) for each in PASSES if each.help),
    Setting("--accuracy", "also compare outputs and gradients with those of a higher precision", action=ON_OFF),
    Setting("--max-latency", "name the run with the highest throughput whose p99 is within this", "MS",
            values.milliseconds, dest="max_latency_ms"),
    Setting("--stress", "then keep running for S seconds, to find slowdowns and leaks", "S", seconds, dest="stress_s"),
)
OUTPUT = (
    Setting("--results-dir", "where results are stored (default: results)", "DIR", path_unless=()),
    Setting("--pack-after", "compress the sweeps there that are this old, or `never` (default: 4d)", "AGE", values.age),
    Setting("--prune-after", "delete the detail of the sweeps there that are this old, such as 90d", "AGE", values.age),
    Setting("--json", "also write the list of results to this file", "FILE", path_unless=(), common=True),
    Setting("--profile-folder", "like --profile, and copy each trace to this folder", "DIR", path_unless=(),
            implies={"profile": True}),
    Setting("--keep-export", "copy the exported model to this new folder", "DIR", path_unless=()),
    Setting("--metrics", f"which TorchBench lines to print: {', '.join(_LINES)}", "A,B", several(one_of(_LINES))),
    Setting("--baseline", "compare with these results; `latest` takes each benchmark's own from earlier runs", "PATH",
            path_unless=("latest",), common=True),
    Setting("--threshold", f"ignore changes smaller than this (default: {THRESHOLD:.0%})", "PERCENT",
            values.percentage),
    Setting("--fail-on", f"what gives exit status 3: {', '.join(get_args(Regression))} (default: {','.join(FAIL_ON)})",
            "A,B", several(one_of(get_args(Regression)))),
    Setting("--junit", "also write JUnit XML to this file", "FILE", path_unless=()),
    Setting("--tag", "store this tag with each result", "KEY=VALUE", values.tag, action="append", pairs=True),
    Setting("--dry-run", "print the plan, and run nothing", action=SWITCH, in_files=False),
)
VIEWS = (
    Setting("--view", f"group the rows by {', '.join(_VIEWS)} (default: tree)", "VIEW", one_of(_VIEWS), common=True),
    Setting("--within", "count only these layers and their children", "REGEX"),
    Setting("--type", "count only layers of these types", "REGEX"),
    Setting("--name", "show only rows whose whole name matches", "REGEX"),
    Setting("--hide", "hide rows whose whole name matches", "REGEX"),
    Setting("--depth", "show only N levels below the model", "N", whole(0, 10**6)),
    Setting("--min-ms", "show only rows with at least this time", "N", amount(scaled=False)),
    *(Setting(f"--min-{name}", f"show only rows with at least {what}", "N", amount(scaled=True))
      for name, what in (("bytes", "this peak memory"), ("flops", "N FLOPs"), ("params", "N parameters"))),
    Setting("--order-by", "sort by this column: numbers descending, text ascending", "COLUMN"),
    Setting("--top", "show only the N largest rows", "N", whole(1, 10**9)),
    Setting("--columns", "the columns to show; give a wrong name to list them all", "A,B", several(str)),
    Setting("--only-step", "show profiled step N instead of the mean", "N", whole(1, 10**6), dest="step"),
    Setting("--fold", "merge repeated blocks into one row", action=SWITCH),
    Setting("--advise", "suggest what could make the step faster", action=SWITCH, common=True),
    Setting("--call-graph", "show the step's Python calls, measured with cProfile", action=SWITCH),
    Setting("-o --output", "write to a file: .txt, .json, .csv, .html, .trace.json, .pb.gz or .prof", "FILE",
            path_unless=()),
    Setting("--format", f"{', '.join(FORMATS)} (default: from the file's suffix, or text)", "FORMAT", one_of(FORMATS)),
)
SLURM = (
    Setting("--slurm", "submit each run as a Slurm job", action=ON_OFF, common=True),
    *(Setting(f"--{name}", f"passed to sbatch as --{name}", "NAME", values.line)
      for name in ("partition", "account", "qos", "constraint")),
    Setting("--gpus", "GPUs per job (default: one for -d cuda)", "[TYPE:]N", values.gpus),
    Setting("--cpus", "CPUs per job (default: what the model needs)", "N", whole(1, 4096)),
    Setting("--mem", "memory per job, such as 16G (default: what the model needs)", "SIZE", values.memory),
    Setting("--time", "time limit per job (default: what the model needs)", "T", values.duration, dest="time_s"),
    Setting("--each-node", "make each run on every node and every GPU, and name the slow ones", action=ON_OFF),
    Setting("--nodelist", "the nodes for --each-node, such as gpu[01-16] (default: the partition's)", "NODES",
            values.line),
    Setting("--exclusive", "do not share nodes with other jobs", action=ON_OFF),
    Setting("--array-parallelism", "run at most N jobs at once", "N", whole(1, 10**6)),
    Setting("--setup", "a shell line that each job runs first", "LINE", action="append"),
    Setting("--sbatch", "any other sbatch option", "OPTION[=VALUE]", values.sbatch_option, action="append", pairs=True),
    Setting("--deadline", "cancel jobs that are not done after this time (default: 24h)", "T", values.duration,
            dest="deadline_s"),
    Setting("--wait", "wait for the jobs (default), or return once they are submitted", action=ON_OFF),
)
# fmt: on
GROUPS = {
    "models": MODELS,
    "what to run (separate values with commas; every combination is run)": WORK,
    "how to measure": (*MEASURING, *WORKERS),
    "output": OUTPUT,
    "profile views": VIEWS,
    "Slurm": SLURM,
}
SETTINGS = {setting.name: setting for group in GROUPS.values() for setting in group}
# The three ways to choose models.
SELECTION = ("models", "all", "suite")
# The settings that each [[run]] of a sweep file can have for itself.
OF_ONE_RUN = {"benchmark", *(setting.name for setting in (*WORK, *WORKERS, *MEASURING))}
