"""Checks the layers of compiled and exported models, on resnet50, BERT and GPT-2 at batch 1.

shares      At least 90% of the step goes to a module below the root: compiled, in eval and train, also with a graph
            break in every block; and exported, in eval.
overhead    The labels change the timed step by under 1%, in pairs against plain torch.compile.
bare        Each back end's step is within 3% of a bare loop over its own interface.
planted     Work worth 5% of the step, in one layer of a compiled model, has that layer or its fused group named
            first by `ab` in 90% of 20 trials.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

import networks
import torch
from helpers.pairs import ROOT, conclude, interleave, ratios, seconds, verdict, with_interval
from torch._inductor.graph import GraphLowering

from benchsuite import Options
from benchsuite.profiler.capture.torch_private.kernel_labels import label_from_now_on
from benchsuite.runner.worker.stopwatch import Stopwatch
from benchsuite.zoo.user import load_user_model

FILE = Path(networks.__file__)
SHARES = {
    "inductor eval": "--compile",
    "inductor train": "--compile -t train",
    "breaks eval": "--compile --env BREAKS=1",
    "breaks train": "--compile -t train --env BREAKS=1",
    **{name: f"--backend {name}" for name in ("onnxruntime", "openvino", "aoti")},
}
# Layers whose added work fuses with that of others, and layers that were a library's kernel.
PLANTS = {
    "resnet50": ["layer1.1.bn3", "layer2.2.conv3"],
    "bert": ["bert.encoder.layer.3.intermediate.intermediate_act_fn", "bert.encoder.layer.8.intermediate.dense"],
    "gpt2": ["transformer.h.5.mlp.act"],
}
TRIED_ROUNDS = 16


def command(folder, *words):
    output = folder / "output.json"
    output.unlink(missing_ok=True)
    flags = ["--results-dir", folder, "--json", output]
    subprocess.run([sys.executable, "-m", "benchsuite", *words, *flags], cwd=ROOT, capture_output=True, check=False)
    return json.loads(output.read_text())[0]


def shares(folder, name, flags):
    for mode in flags.modes:
        result = command(folder, "run", f"{FILE}:{name}", *SHARES[mode].split(), "--processes", "1", "--steps", "6")
        profile = result["profile"]
        if not profile:
            print(f"| {name} | {mode} | {result['error'] or result['warnings']} | {verdict(f'{name} {mode}', False)} |")
            continue
        # The harness compiles neither the loss nor the optimizer.
        step_ms = profile["step_ms"] - (profile["loss_ms"] or 0) - (profile["optimizer_ms"] or 0)
        below = sum((each["self_forward_ms"] or 0) + (each["self_backward_ms"] or 0) for each in profile["layers"][1:])
        fused = sum(group["ms"] for group in profile["fused"] if group["owner"])
        met = verdict(f"{name} {mode}", below / step_ms >= 0.9)
        print(f"| {name} | {mode} | {step_ms:.0f} ms | {below / step_ms:.1%} | {fused / step_ms:.1%} fused | {met} |")


def _overhead(name):
    """One module, compiled twice in one process. Two processes differ by more than 1% in their memory's layout."""
    module, tensor = getattr(networks, name)(1)
    module.eval()
    plain, labelled = torch.compile(lambda: module(tensor)), torch.compile(lambda: module(tensor))
    codes = []
    GraphLowering.save_output_code = codes.append
    with torch.no_grad():
        plain()
        label_from_now_on()
        labelled()
        assert codes[0].count("#") < codes[-1].count("#"), "Only the second should have labels."
        sides = {"plain": partial(seconds, plain), "labelled": partial(seconds, labelled)}
        return with_interval(ratios(interleave(sides, 154), "labelled", "plain")[4:])


def overhead(_, name, __):
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # Labelling cannot be switched off again.
        ratio, low, high = fresh.submit(_overhead, name).result()
    met = verdict(f"{name}'s overhead", abs(ratio - 1) < 0.01)
    print(f"| {name} | {ratio:.3f} ({low:.3f} to {high:.3f}) | {met} |")


def bare_step(backend, folder, tensor):
    if backend == "aoti":
        return partial(torch._inductor.aoti_load_package(str(folder / "model.pt2")), tensor)
    if backend == "onnxruntime":
        library = sys.modules["onnxruntime"]
        options = library.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = library.InferenceSession(folder / "model.onnx", options)
        return partial(session.run, None, {session.get_inputs()[0].name: tensor.numpy()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = sys.modules["openvino"].Core().compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    return partial(request.infer, [tensor.numpy()], share_inputs=True, share_outputs=True)


def bare(folder, name, flags):
    """With one thread, because an idle session's threads spin, which would slow the other."""
    torch.set_num_threads(1)
    for backend in ("onnxruntime", "openvino", "aoti"):
        model = load_user_model(FILE, name)("eval", "cpu", 1, Options(compile=True, backend=backend))
        step = bare_step(backend, model.module.folder, model.example_inputs[0])
        sides = {"ours": Stopwatch(model.invoke, model.device), "bare": lambda step=step: 1000 * seconds(step)}
        ratio, low, high = with_interval(ratios(interleave(sides, 44), "ours", "bare")[4:])
        met = verdict(f"{name} on {backend}", abs(ratio - 1) <= 0.03)
        print(f"| {name} | {backend} | {ratio:.3f} ({low:.3f} to {high:.3f}) | {met} |")


def five_percent(name):
    """For each of the model's PLANTS, the rounds that take 5% of the compiled step."""
    module, tensor = getattr(networks, name)(1)
    compiled, outputs = torch.compile(module.eval()), {}
    with torch.no_grad():
        for path in PLANTS[name]:
            with module.get_submodule(path).register_forward_hook(
                lambda *call, path=path: outputs.update({path: call[2]})
            ):
                module(tensor)
        extra = torch.compile(
            networks.changed(torch.nn.Sequential(torch.nn.Identity()), plant=f"0:{TRIED_ROUNDS}"), dynamic=False
        )
        sides = {path: partial(seconds, partial(extra, output)) for path, output in outputs.items()}
        times = interleave(sides | {"step": partial(seconds, partial(compiled, tensor))}, 24)
    return [(name, path, round(0.05 * TRIED_ROUNDS / median(ratios(times, path, "step")))) for path in outputs]


def planted(folder, names, flags):
    plants, hits = [plant for name in names for plant in five_percent(name)], 0
    for trial in range(flags.trials):
        name, path, rounds = plants[trial % len(plants)]
        words = ("--compile", f"--b=--env PLANT={path}:{rounds}", "--processes", str(flags.pairs))
        found = command(folder, "ab", f"{FILE}:{name}", *words)
        first = next(iter(found["layers"]), {"path": None})
        is_group = first["path"] and first["kind"].endswith("[fused]") and path.startswith(first["path"] + ".")
        hits += bool(first["path"] == path or is_group)
        print(f"| {name} | {path} | {rounds} | {found['ratio']:.3f} | {found['verdict']} | {first['path']} |")
    print(f"Named first in {hits} of {flags.trials}: {verdict('planted', hits >= 0.9 * flags.trials)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["shares", "overhead", "bare", "planted"])
    parser.add_argument("--models", nargs="+", choices=networks.NAMES, default=networks.NAMES)
    parser.add_argument("--modes", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--trials", type=int, default=20)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for which in [flags.models] if flags.check == "planted" else flags.models:
            globals()[flags.check](Path(folder), which, flags)
    conclude()


if __name__ == "__main__":
    main()
