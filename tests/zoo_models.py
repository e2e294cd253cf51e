"""The zoo's real architectures, on inputs small enough for two cores."""

from benchsuite import Options, load_model_by_name

OFFLINE = {"weights": "random", "data": "synthetic"}
# Each library, each family and each kind of step. `make test-zoo` takes every model.
SPREAD = [
    "resnet18", "timm_efficientnet", "vision_fasterrcnn", "hf_dinov2", "hf_T5", "hf_MiniLM", "hf_T5_generate",
    "word_lstm", "ngram_classifier", "conformer", "conv_tasnet", "graphsage", "dcgan", "actor_critic", "nerf",
]  # fmt: skip
_SHORTER = {"train_length": 16, "eval_length": 24, "seconds": 1, "new_tokens": 4, "transcript_length": 8}
# A step on two samples would be all overhead.
_LIGHT = (
    "dlrm", "ngram_classifier", "actor_critic", "nerf", "gin", "schnet", "soft_actor_critic", "hf_decision_transformer",
)  # fmt: skip
_OWN = {
    # Any shorter, and it would turn to full attention.
    "hf_BigBird": {"train_length": 768, "eval_length": 768},
    "hf_Reformer": {"train_length": 4096, "eval_length": 256},
    "mamba2": {"length": 128},
    "r2plus1d_18": {"image_side": 48},
    "raft_large": {"image_side": 128},
    "hf_depth_anything": {"image_side": 56},
    "stable_diffusion_unet": {"latent_side": 8},
    **{name: {"image_side": 64} for name in ("cyclegan", "hf_dinov3", "hf_Qwen3_VL_4_layers", "hf_vjepa2", "moco")},
    **{name: {"image_side": 32} for name in ("stable_diffusion_vae", "unet")},
    **{name: {"image_side": 64} for name in ("deeplabv3_resnet50", "vgg16", "resnet152", "densenet121")},
    **{name: {"image_side": 96} for name in ("vision_fasterrcnn", "vision_maskrcnn", "vision_retinanet", "hf_detr")},
}


def small_class(name):
    return type("Model", (load_model_by_name(name),), _SHORTER | _OWN.get(name, {}))


def small(name, test, batch_size=None, device="cpu", **options):
    model = small_class(name)
    default = model.metadata.default_batch_size(test, "cpu") or 1
    batch_size = batch_size or (default if name in _LIGHT else min(default, 2))
    return model(test, device, batch_size, Options(**OFFLINE | options))


# The null GPU computes nothing, so it cannot run work that depends on computed values. Its README has each reason.
NEED_VALUES = {
    **dict.fromkeys(["conformer", "emformer_rnnt", "tacotron2", "hf_Longformer"], ("eval", "train")),
    **dict.fromkeys(
        ["vision_fasterrcnn", "vision_maskrcnn", "vision_retinanet", "mobilenet_v2_qat"], ("eval", "train")
    ),
    **dict.fromkeys(["hf_detr", "hubert", "hf_vjepa2"], ("train",)),
    "hf_Qwen3_VL_4_layers": ("eval", "train"),
    **dict.fromkeys(["hf_Reformer", "hf_GPT2_sampling"], ("eval",)),
}
SHORT = ("--processes", "1", "--warmup", "1", "--steps", "2", "--timeout", "300")


def needs_values(result):
    return result.machine.device_name == "Null GPU" and result.spec.test in NEED_VALUES.get(result.spec.model, ())


def fault_on_cuda(result):
    """What is wrong with a zoo model's result, if anything. Each layer that multiplies must have its kernels' time."""
    if result.status == "unsupported":
        return None if "only on a CPU" in result.error or "has no train test" in result.error else result.error
    if needs_values(result):
        return result.error if "initializ" in (result.error or "") else None
    if not (profile := result.profile) or profile.lost_kernels or not result.layer_samples:
        return result.error or result.warnings
    if profile.unattributed_ms > 0.05 * profile.device_busy_ms:
        return f"{profile.unattributed_ms} of {profile.device_busy_ms} ms are unattributed"
    return [
        layer.path
        for layer in profile.layers
        if (layer.self_forward_flops and not layer.self_forward_ms)
        or (layer.self_backward_flops and not layer.self_backward_ms)
    ]
