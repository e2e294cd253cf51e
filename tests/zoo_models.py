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
