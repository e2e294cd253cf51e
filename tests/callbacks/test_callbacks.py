"""Real trainers, with accumulation and with evaluation in between."""

import pytest
import torch
from fake_clock import spend
from layers import indexed, slept, torch_state
from torch import nn
from torch.utils.data import DataLoader

import benchsuite

pytestmark = pytest.mark.slow


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, _):
        spend(5)
        return {"x": torch.ones(4), "labels": torch.ones(4)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, labels):
        return {"loss": (self.linear(x) - labels).square().mean()}


def with_lightning(folder, most, **options):
    import lightning

    from benchsuite.callbacks import LightningCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def training_step(self, batch):
            return self.linear(batch["x"]).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = LightningCallback(**options)
    settings = {"max_steps": most, "accumulate_grad_batches": 2, "val_check_interval": 6, "limit_val_batches": 8}
    trainer = lightning.Trainer(callbacks=[callback], default_root_dir=folder, accelerator="cpu", **settings)
    trainer.fit(Module(), DataLoader(Samples(), 2), DataLoader(Samples(), 2))
    return callback


def with_transformers(folder, most, **options):
    import transformers

    from benchsuite.callbacks import TrainerCallback

    callback = TrainerCallback(**options)
    settings = {"max_steps": most, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, use_cpu=True, **settings)
    transformers.Trainer(
        Net(), arguments, train_dataset=Samples(), eval_dataset=Samples(), callbacks=[callback]
    ).train()
    return callback


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize("train", [with_lightning, with_transformers])
@pytest.mark.parametrize(("steps", "profiled"), [(9, 5), (6, 4)])
def test_optimizer_steps_are_profiled_without_warm_up_and_evaluation(train, tmp_path, steps, profiled):
    before = torch_state()
    callback = train(tmp_path, steps, warmup=2, steps=5, save=tmp_path / "results")
    profile = indexed(callback.profile)
    assert (profile["steps"], profile["linear"]["calls"]) == (profiled, 2) and slept(profile["data_ms"], 20)
    assert profile["linear"]["backward_ms"] > 0 < profile["optimizer_ms"] and torch_state() == before
    assert benchsuite.load_profile(callback.file).to_dict()["steps"] == profiled


def test_training_that_ends_in_the_warm_up_warns(tmp_path):
    with pytest.warns(UserWarning, match="training ended after 2 step"):
        assert with_transformers(tmp_path, 2).profile is None
