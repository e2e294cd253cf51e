"""The flags of TorchBench's run.py and install.py that benchsuite does not have under the same name.

Each is replaced by benchsuite's flags, left out with a note, or refused with what to use instead. A flag may be left
out only if it would not change what is measured.
"""

import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchsuite.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`flags` are separated by spaces. `value` is a regex for the values that the rule is for, if they take one."""

    flags: str
    value: str | None = None
    # benchsuite's flags. `{}` stands for the value.
    same_as: str = ""
    # Why the flag has no effect.
    note: str = ""
    # What to use instead of a flag that is refused.
    advice: str = ""


def _list_of(names: str) -> str:
    return f"({names})(,({names}))*"


def _inductor(variable: str) -> str:
    return f"--inductor --env=TORCHINDUCTOR_{variable}"


_ANY = ".*"
_DETAILS = "record_shapes|profile_memory|with_stack|with_flops|with_modules"
_PROFILE_IS_APART = "the timed steps run without the profiler. --no-profile leaves out the profile"
_OWN_FILE = "in a file of your own, and run it as FILE.py:FUNCTION"
_QUANTIZE = "Use --quantize"
# inductor's switches that have an environment variable, and those that have none.
_VARIABLES = {"max_autotune_gemm": "MAX_AUTOTUNE_GEMM", "triton-unique_kernel_names": "UNIQUE_KERNEL_NAMES"}
_CONFIGS = ("fallback_random", "split_cat_fx_passes", "group_fusion", "batch_fusion", "debug")
_PREFIXES = {"--pt2-": True, "--no-pt2-": False}

# The first rule that fits is used.
# fmt: off
RUN = (
    # Measuring
    Rule(flags="--stress", value=r"0+\.?0*"),
    Rule(flags="--metrics", value="", same_as="--metrics=none"),
    Rule(flags="--num-batch", value="1"),
    Rule(flags="--num-batch", advice="A step is always one batch. Use --steps N for more steps, or --bs N"),
    Rule(flags="--export-metrics", advice="Use --json FILE, or `benchsuite report latest -o FILE.csv` after the run"),
    Rule(flags="--metrics-gpu-backend", value="torch"),
    Rule(flags="--metrics-gpu-backend", value=_ANY,
         advice="GPU memory is read from torch's allocator. Use --metrics-gpu-backend torch, or leave the flag out"),
    Rule(flags="--cudastreams", advice="Use several batch sizes, as in --bs 1,8,32, to see how the throughput scales"),
    Rule(flags="--use_cosine_similarity", advice="Use --accuracy alone: it checks each tensor's relative error"),
    Rule(flags="--distributed --distributed_wrap_fn --rank --world_size",
         advice="Use --ranks N, with --parallel ddp or fsdp. benchsuite starts the ranks itself"),
    # Precision
    Rule(flags="--precision", value="bypass", advice="Use --precision torch_default"),
    Rule(flags="--precision", value="fx_int8|fp8", advice=_QUANTIZE),
    Rule(flags="--quantization --quant-engine", advice=_QUANTIZE),
    # Profiling
    Rule(flags="--profile-export-chrome-trace", same_as="--profile"),
    Rule(flags="--profile-devices", value=_list_of("cpu|cuda|mps"),
         note="the profile's activities follow from the device that -d names"),
    Rule(flags="--profile-devices", value=_ANY, advice="Use -d to choose the device, and --profile"),
    Rule(flags="--no-profile-detailed", note=_PROFILE_IS_APART),
    Rule(flags="--disable-profile-options", value=_list_of(_DETAILS), note=_PROFILE_IS_APART),
    Rule(flags="--disable-profile-options", value=_ANY, advice="Use --no-profile to leave out the profile"),
    Rule(flags="--profile-eg --profile-eg-folder",
         advice="Use --profile-folder DIR for a Chrome trace, or --view flow for the data flow between layers"),
    # Compiling
    Rule(flags="--cold-start", same_as="--compile --env=TORCHINDUCTOR_FORCE_DISABLE_CACHES=1"),
    Rule(flags="--pt2_debug_log", same_as="--compile --env=TORCH_LOGS=+dynamo,+inductor,+aot"),
    Rule(flags="--freeze_prepack_weights", same_as=_inductor("FREEZING=1")),
    Rule(flags="--torchinductor_compile_threads", value="[1-9][0-9]{0,3}", same_as=_inductor("COMPILE_THREADS={}")),
    Rule(flags="--torchinductor_compile_threads", value=_ANY, advice="Use a whole number from 1 to 9,999"),
    *(Rule(flags=prefix + name, same_as=_inductor(f"{variable}={on:d}"))
      for name, variable in _VARIABLES.items() for prefix, on in _PREFIXES.items()),
    *(Rule(flags=prefix + name, advice=f"Set torch._inductor.config.{name} = {on} {_OWN_FILE}")
      for name in _CONFIGS for prefix, on in _PREFIXES.items()),
    Rule(flags="--torchinductor_post_grad_batch_fusion",
         advice=f"Set torch._inductor.config.post_grad_fusion_options {_OWN_FILE}"),
    Rule(flags="--pt2-triton-cudagraphs", advice="Use --compile reduce-overhead, or --compile max-autotune"),
    Rule(flags="--no-pt2-triton-cudagraphs", advice="Use --compile, or --compile max-autotune-no-cudagraphs"),
    Rule(flags="--nopython", advice="Use --compile: the run lists its graph breaks, with their reasons"),
    Rule(flags="--dynamic-batch-only", advice="Use --dynamic-shapes, which makes every dimension dynamic"),
    Rule(flags="--dynamo_disable_optimizer_step", value="(?i)y|yes|t|true|on|1",
         note="the optimizer is never compiled"),
    Rule(flags="--dynamo_disable_optimizer_step", value=_ANY,
         advice="The optimizer is never compiled. Use --compile without this flag"),
    # The flags of its TorchScript, TensorRT and AITemplate back ends
    Rule(flags="--use_cuda_graph", advice="Use --backend cudagraph, or --compile reduce-overhead"),
    Rule(flags="--no-ofi --fuser --truncate_long_and_double --workspace_size --min_block_size --ir",
         advice="There is no TorchScript or TensorRT back end. Use --compile"),
)
INSTALL = (
    Rule(flags="--test-mode", note="no package is installed or changed"),
    Rule(flags="--canary", note="the zoo has no canary models"),
    Rule(flags="--userbenchmark", advice="Use `benchsuite install` without it, or name the models that you need"),
)
# fmt: on


def translated(arguments: Sequence[str], rules: Sequence[Rule]) -> Iterator[str]:
    """Apply the rules. All other words are passed on, as is everything after `--`."""
    words = deque(arguments)
    while words and words[0] != "--":
        word = words.popleft()
        flag, equals, value = word.partition("=")
        follows = not equals and bool(words) and not words[0].startswith("--")
        value = words[0] if follows else value
        rule = next((rule for rule in rules if _fits(rule, flag, value, inline=bool(equals))), None)
        if rule is None or (rule.value == "" and not (equals or follows)):
            yield word
            continue
        if rule.advice:
            asked = flag if rule.value is None else f"{flag} {value}" if value else f"{flag} without a value"
            raise UsageError(f"{asked} is not supported. {rule.advice}.")
        if rule.value is not None and follows:
            words.popleft()
        if rule.note:
            print(f"Note: {flag} has no effect: {rule.note}.", file=sys.stderr)
        yield from rule.same_as.format(value).split()
    yield from words


def _fits(rule: Rule, flag: str, value: str, *, inline: bool) -> bool:
    if flag not in rule.flags.split():
        return False
    if rule.value is None:  # `--cold-start=0` must not be read as `--cold-start`.
        return bool(rule.advice) or not inline
    return re.fullmatch(rule.value, value, re.DOTALL) is not None
