"""Does a narrow bottleneck, trained to predict the future from every position, give a better forecast?"""

from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench import Arm, InputError, Run, Signature, Splits, Study
from stagebench.models import RnnSmall, TransformerTiny
from stagebench.tracks.synthetic import sequence

BACKBONES = ("transformer_tiny", "rnn_small")
PROBE_ROWS = 32


class Bottleneck(nn.Module):
    """Squeezes each position's state into z. The forecast and the response head q see nothing else."""

    def __init__(self, backbone: TransformerTiny | RnnSmall, length: int, size: int) -> None:
        super().__init__()
        self.backbone = backbone
        # How many of the last states the backbone's head reads.
        self.read = length if isinstance(backbone, TransformerTiny) else 1
        self.squeeze = nn.Linear(backbone.head.in_features // self.read, size)
        self.head = nn.Linear(self.read * size, backbone.head.out_features)
        self.q_hidden = nn.Linear(size, 16)
        self.q_position = nn.Parameter(torch.zeros(length, 16))
        self.q_out = nn.Linear(16, backbone.head.out_features)
        del backbone.head

    def forecast_and_response(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast [batch, outputs], and q(z, position) [batch, length, outputs]."""
        z = self.squeeze(self.backbone.features(x))
        forecast = self.head(z[:, -self.read :].flatten(1))
        return forecast, self.q_out((self.q_hidden(z) + self.q_position).relu())

    def forward(self, x: Tensor) -> Tensor:
        return self.forecast_and_response(x)[0]


def loss(model: Bottleneck, x: Tensor, y: Tensor, alpha: float) -> Tensor:
    forecast, response = model.forecast_and_response(x)
    return F.mse_loss(forecast, y) + alpha * (response - y.unsqueeze(1)).square().mean()


@torch.no_grad()
def measure(run: Run, data: Splits) -> dict[str, Any]:
    """Nudges the middle input, and compares the forecast's change with that of q's mean over positions."""
    if not isinstance(run.model, Bottleneck):
        return {}
    x, y = (column[:PROBE_ROWS] for column in data.test)
    position = x.shape[1] // 2
    nudged = x.clone()
    # The amounts differ, or a linear response would be the same in all rows and correlate with nothing.
    nudged[:, position] += torch.linspace(-0.5, 0.5, len(x), device=x.device).unsqueeze(1)
    forecast, response = run.model.forecast_and_response(x)
    nudged_forecast, nudged_response = run.model.forecast_and_response(nudged)
    changes = torch.stack([nudged_forecast - forecast, (nudged_response - response).mean(1)]).flatten(1)
    return {
        "event_position": position,
        "correlation": float(changes.corrcoef()[0, 1].nan_to_num(0)),
        "forecast_change_std": float(changes[0].std()),
        "q_change_std": float(changes[1].std()),
        "q_explained_variance": float(1 - F.mse_loss(response.mean(1), y) / y.var(correction=0)),
    }


def judge(baseline: list[dict[str, Any]], idea: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    observed = {figure: fmean(seed[figure] for seed in idea) for figure in idea[0]}
    observed["event_position"] = idea[0]["event_position"]
    # Two heads on one narrow z move together even when they fit noise, so q must also be right.
    return observed, observed["correlation"] >= 0.7 and observed["q_explained_variance"] >= 0.1


def math_check() -> dict[str, Any]:
    """For a response λ(ρZ + √(1 − ρ²)ε), the gap G = E Var(response | Z) is λ²(1 − ρ²)."""
    rng = np.random.default_rng(0)
    cases = [(1.0, 0.0), (2.0, 0.6), (4.0, 0.9)]
    predicted, observed = [], []
    for scale, rho in cases:
        z, noise = rng.normal(size=(500, 1)), rng.normal(size=(500, 1000))
        response = scale * (rho * z + np.sqrt(1 - rho**2) * noise)
        observed.append(float(response.var(axis=1, ddof=1).mean()))
        predicted.append(scale**2 * (1 - rho**2))
    error = float(np.abs(np.divide(observed, predicted) - 1).max())
    return {
        "lambda_and_rho": [list(case) for case in cases],
        "predicted_G": predicted,
        "observed_G": observed,
        "relative_error": error,
        "passed": error < 0.01,
    }


def study(backbone: str = "transformer_tiny", bottleneck: int = 4) -> Study:
    if backbone not in BACKBONES:
        raise InputError(f"unknown backbone {backbone!r}; choose from {', '.join(BACKBONES)}")
    if bottleneck < 1:
        raise InputError(f"bottleneck must be at least 1, not {bottleneck}")

    def plain(data: Splits) -> TransformerTiny | RnnSmall:
        if backbone == "rnn_small":
            return RnnSmall(data.inputs, data.outputs)
        return TransformerTiny(data.inputs, data.outputs, length=data.train[0].shape[1])

    def squeezed(data: Splits) -> Bottleneck:
        # Built first from the same seed, the backbone starts with the baseline's weights.
        return Bottleneck(plain(data), data.train[0].shape[1], bottleneck)

    return Study(
        "response_bottleneck",
        sequence,
        Arm("no bottleneck", plain),
        Arm("response bottleneck", squeezed, loss=loss, grid={"alpha": [0.2]}, copy_init=True),
        signature=Signature(
            "When the middle input is nudged, the forecast's change correlates with q's at 0.7 or more, and "
            "q explains at least 10% of the variance of held-out targets.",
            measure,
            judge,
        ),
        math_check=math_check,
        grid={"lr": [0.001, 0.003, 0.006]},
        epochs=8,
        model_name=backbone,
        limitations="q is trained on the observed next value, not on counterfactual rollouts. The bottleneck "
        "also shrinks the forecasting head, so a difference need not come from the auxiliary loss; "
        "--set alpha=0 separates the two.",
    )
