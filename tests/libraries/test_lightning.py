"""A LightningModule trains on native as it does under its own Trainer."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, StepLR

from stagebench import train
from tests.libraries.public_code import lightning

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_data/lightning_module.py"))
FORMS = {
    "a scheduler": lambda o: {"optimizer": o, "lr_scheduler": ExponentialLR(o, 0.5)},
    "none": lambda o: {"optimizer": o},
    "by step": lambda o: {
        "optimizer": o,
        "lr_scheduler": {"scheduler": StepLR(o, 2, 0.7), "interval": "step"},
    },
    "a frequency": lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": StepLR(o, 1), "frequency": 2}}],
    "two lists": lambda o: ([o], [ExponentialLR(o, 0.5)]),
    "two intervals": lambda o: (
        [o],
        [ExponentialLR(o, 0.5), {"scheduler": ExponentialLR(o, 0.9), "interval": "step", "frequency": 2}],
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_it_ends_with_the_trainers_weights(form):
    class Module(EXAMPLE["Classifier"]):
        def configure_optimizers(self):
            return FORMS[form](torch.optim.AdamW(self.parameters(), 0.02))

    torch.manual_seed(1)
    data, arm = (torch.randn(32, 5), torch.randint(3, (32,))), EXAMPLE["baseline"]
    torch.manual_seed(0)
    expected = Module(5, 3, 0.02, 0.1)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 8)
    lightning.Trainer(max_epochs=5, accelerator="cpu", **quiet).fit(expected, batches)
    [run] = train(
        lambda: Module(5, 3, 0.02, 0.1),
        data,
        arm.loss,
        optimizer=lambda model: model.configure_optimizers(),
        epochs=5,
        batch_size=8,
        seeds=[0],
        shuffle=False,
        engine="native",
    )
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-3)
