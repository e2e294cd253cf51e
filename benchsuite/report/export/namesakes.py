"""The models that have the name of one of TorchBench's, but another network, input or step.

docs/models/torchbench.md says how each differs.
"""

from benchsuite.results.spec import RunSpec

ALWAYS = frozenset(
    {
        *("dcgan", "dlrm", "hf_Bert_large", "hf_T5_generate", "hf_Whisper", "hf_clip", "hf_distil_whisper"),
        *("maml", "moco", "soft_actor_critic", "stable_diffusion_text_encoder", "stable_diffusion_unet"),
        *("tacotron2", "vision_maskrcnn"),
    }
)
IN_TRAIN = frozenset({"squeezenet1_1"})
IN_EVAL_ON_A_CPU = frozenset({"hf_BigBird", "hf_GPT2", "hf_Longformer", "hf_Reformer", "hf_T5"})


def does_other_work(spec: RunSpec) -> bool:
    if spec.test == "train":
        return spec.model in ALWAYS | IN_TRAIN
    return spec.model in ALWAYS or (spec.device_type == "cpu" and spec.model in IN_EVAL_ON_A_CPU)
