"""Trains a tiny classifier with Lightning, and writes its figures to result.json."""

import csv
import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        logits, y = self.layers(batch[0]), batch[1]
        self.log("eval_loss", nn.functional.cross_entropy(logits, y), sync_dist=True, on_epoch=True)
        self.log("accuracy", (logits.argmax(-1) == y).float().mean(), sync_dist=True, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def logged(name):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


lightning.seed_everything(0)
labels = torch.arange(86) % 3
features = torch.randn(86, 3) + 3 * torch.eye(3)[labels]
training = DataLoader(TensorDataset(features[:64], labels[:64]), batch_size=8, shuffle=True)
evaluation = DataLoader(TensorDataset(features[64:], labels[64:]), batch_size=4)

checkpoints = ModelCheckpoint("checkpoints", monitor="eval_loss", save_last=True)
trainer = lightning.Trainer(
    strategy="ddp",
    devices=2,
    sync_batchnorm=torch.cuda.is_available(),
    max_epochs=3,
    logger=CSVLogger("logs"),
    log_every_n_steps=1,
    callbacks=[checkpoints],
    enable_progress_bar=False,
)
trainer.fit(Classifier(), training, evaluation)
(restored,) = trainer.validate(Classifier(), evaluation, ckpt_path=checkpoints.last_model_path)

if trainer.is_global_zero:
    result = {
        "losses": logged("loss_step"),
        "epoch_losses": logged("loss_epoch"),
        "eval_losses": logged("eval_loss")[:-1],  # The last is the restored model's.
        "accuracies": logged("accuracy")[:-1],
        "restored_loss": restored["eval_loss"],
        "backend": torch.distributed.get_backend(),
        "ranks": trainer.world_size,
    }
    Path("result.json").write_text(json.dumps(result))
trainer.strategy.barrier()
