"""A Lightning module around `Bigram`."""

import lightning
import torch
from torchmetrics import MeanMetric

from tests.frameworks.models import Bigram, losses

QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.val_loss = Bigram(), MeanMetric()

    def training_step(self, batch):
        return losses(self.net, batch["tokens"]).mean() * batch["weight"]

    def validation_step(self, batch):
        self.val_loss.update(losses(self.net, batch["tokens"])[batch["mask"]])
        self.log("val_loss", self.val_loss)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # this makes Lightning read ahead early
        return torch.optim.AdamW(self.parameters(), lr=0.05)
