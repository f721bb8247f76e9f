"""Does label smoothing help a LightningModule? Its own training step and optimisers run on native.

pip install lightning
python -m stagebench.run examples/own_data/lightning_module.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Arm, Study, digits_track


class Classifier(lightning.LightningModule):
    def __init__(self, inputs, classes, lr, smoothing=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, classes))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y, label_smoothing=self.hparams.smoothing)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return {
            "optimizer": optimizer,
            "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        }


def model(data, lr, smoothing=0.0):
    return Classifier(data.inputs, data.outputs, lr, smoothing)


baseline = Arm(
    "plain",
    model,
    loss=lambda model, *batch: model.training_step(batch, 0),
    optimizer=lambda model, lr: model.configure_optimizers(),
)
idea = Arm("label smoothing", grid={"smoothing": [0.1]})
study = Study("lightning", digits_track(), baseline, idea, epochs=20)
