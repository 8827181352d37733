import os

import lightning
import pytest
import thunder
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from tests.integrations.runs import assert_same_weights, wait_for_all
from tests.parity import assert_same, jit
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, Rematerialize, TracefitError

pytestmark = pytest.mark.filterwarnings("ignore:.*num_workers")


class Classifier(lightning.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, 6))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def loader():
    generator = torch.Generator().manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(24, 4, generator=generator), torch.arange(24) % 6)
    return torch.utils.data.DataLoader(data, 3)


def fitted(model, folder, resume=None, **options):
    usual = {"devices": int(os.environ.get("WORLD_SIZE", 1)), "accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "callbacks": [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    }
    trainer = lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 2} | usual | quiet | options)
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    wait_for_all()
    return trainer


def check(folder, make):
    eager, ours = Classifier(), make()
    losses = [fitted(x, folder / name).callback_metrics["val_loss"] for x, name in ((eager, "eager"), (ours, "ours"))]
    assert_same_weights(ours, eager, Classifier().state_dict())
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-5)
    assert_same_weights(ours, Classifier.load_from_checkpoint(folder / "ours/epoch=1.ckpt"))
    fitted(resumed := make(), folder / "again", folder / "ours/epoch=0.ckpt")
    assert_same_weights(resumed, eager)
    return ours


def test_on_one_rank(tmp_path):
    assert thunder.cache_misses(check(tmp_path, lambda: jit(Classifier(), Fit("1MiB")))) == 2


def holding_a_jitted_one():
    model = Classifier()
    model.net = jit(model.net, FSDP())
    return model


@pytest.mark.parametrize("way", ["sharded", "whole", "inside"])
@on_ranks(2, start_group=False)
def test_on_two_ranks(way, tmp_path):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE="2")  # As torchrun sets them.
    transforms = [FSDP(), Fit("1MiB")] if way == "sharded" else [Rematerialize()]
    check(tmp_path, holding_a_jitted_one if way == "inside" else lambda: jit(Classifier(), *transforms))


def test_its_steps_do_not_get_around_the_budget(tmp_path):
    with pytest.raises(TracefitError, match=r"No plan fits.*\n.*optimizer"):
        fitted(jit(Classifier(), Fit(1)), tmp_path, num_sanity_val_steps=0)


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": 2, "strategy": "ddp_spawn"}])
def test_ranks_that_lightning_would_start_are_refused(options, tmp_path):
    with pytest.raises(TracefitError, match="torchrun"):
        fitted(jit(Classifier(), FSDP()), tmp_path, **options)


@on_ranks(2, start_group=False)
def test_averaged_weights_are_saved_whole_and_resume(tmp_path):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE="2")

    def run(model, name, resume=None):
        callbacks = [WeightAveraging(), ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)]
        fitted(model, tmp_path, resume, callbacks=callbacks)
        saved = torch.load(tmp_path / name / "epoch=1.ckpt")
        return saved["state_dict"], saved["current_model_state"]

    expected = run(Classifier(), "eager")
    assert_same(run(jit(Classifier(), FSDP()), "ours"), expected, atol=1e-5)
    assert_same(run(jit(Classifier(), FSDP()), "again", tmp_path / "ours/epoch=0.ckpt"), expected, atol=1e-5)


class Predicting(Classifier):
    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])


@on_ranks(2, start_group=False)
def test_the_other_stages_on_shards(tmp_path):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE="2")
    seen = []
    for name, model in ("eager", Predicting()), ("ours", jit(Predicting(), FSDP(), Fit("1MiB"))):
        before = lightning.Trainer(accelerator="cpu", devices=2, logger=False).validate(model, loader())
        trainer = fitted(model, tmp_path / name)
        first = trainer.test(model, loader(), ckpt_path=tmp_path / name / "epoch=0.ckpt")
        seen.append((before, first, trainer.validate(model, loader()), trainer.predict(model, loader())))
    assert_same(*seen, atol=1e-5)
