"""Where hard rows lose their labels more often, does modelling that missingness give a better classifier?"""

from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench import Arm, Run, Signature, Splits, Study
from stagebench.models import MlpTiny
from stagebench.tracks.synthetic import uncertainty_missingness_classification

ENTROPY_BINS = 8


class JointModel(MlpTiny):
    """A classifier that also holds a and b of P(label is missing) = σ(a + b · entropy)."""

    def __init__(self, data: Splits) -> None:
        super().__init__(data.inputs, data.outputs)
        self.a = nn.Parameter(data.train[2].mean().logit(eps=1e-3))
        self.b = nn.Parameter(torch.zeros(()))


def entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def joint_loss(model: JointModel, x: Tensor, y: Tensor, missing: Tensor) -> Tensor:
    log_probabilities = model(x).log_softmax(-1)
    labelled = F.nll_loss(log_probabilities, y, reduction="sum") / (1 - missing).sum().clamp(min=1)
    return labelled + F.binary_cross_entropy_with_logits(
        model.a + model.b * entropy(log_probabilities), missing
    )


def logistic_slope(entropies: np.ndarray, missing: np.ndarray) -> tuple[float, float]:
    """The slope of a logistic regression of missingness on entropy, and its z score."""
    design = np.stack([np.ones_like(entropies), entropies], axis=1)
    coefficients = np.zeros(2)
    for _ in range(12):  # Newton's method; the ridge keeps it finite on constant or separable data
        p = (1 + np.tanh(design @ coefficients / 2)) / 2
        covariance = np.linalg.inv(design.T * (p * (1 - p)) @ design + 1e-6 * np.eye(2))
        coefficients += covariance @ (design.T @ (missing - p) - 1e-6 * coefficients)
    return float(coefficients[1]), float(coefficients[1] / np.sqrt(covariance[1, 1]))


def binned_correlation(entropies: Tensor, predicted: Tensor, missing: Tensor) -> float:
    bins = entropies.argsort().chunk(ENTROPY_BINS)
    means = torch.tensor([[column[rows].mean() for rows in bins] for column in (predicted, missing)])
    return float(means.corrcoef()[0, 1].nan_to_num(0))


@torch.no_grad()
def measure(run: Run, data: Splits) -> dict[str, Any]:
    """On held-out rows. On training rows a model is surer where it saw a label, whatever the true b."""
    model, (x, _, missing) = run.model, data.test
    entropies = entropy(model(x).log_softmax(-1))
    slope, z = logistic_slope(entropies.double().numpy(force=True), missing.double().numpy(force=True))
    figures = {"held_out_slope": slope, "held_out_z": z}
    if isinstance(model, JointModel):
        predicted = torch.sigmoid(model.a + model.b * entropies)
        figures |= {
            "b": float(model.b),
            "binned_correlation": binned_correlation(entropies, predicted, missing),
        }
    return figures


def judge(baseline: list[dict[str, Any]], idea: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    observed = {
        f"{arm}_{figure}": fmean(seed[figure] for seed in seeds)
        for arm, seeds in (("baseline", baseline), ("idea", idea))
        for figure in seeds[0]
    }
    return observed, observed["idea_b"] > 0 and observed["idea_held_out_z"] > 2


def math_check() -> dict[str, Any]:
    """With r = σ(a + b·H) − missing, the gradient of the loss is mean(r) for a and mean(r·H) for b."""
    data = uncertainty_missingness_classification.data(0, n_train=64)  # type: ignore[operator]
    x, y, missing = data.train
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = JointModel(data).double()
    nn.init.constant_(model.b, 0.7)
    x, missing = x.double(), missing.double()
    gradients = torch.stack(torch.autograd.grad(joint_loss(model, x, y, missing), [model.a, model.b]))
    with torch.no_grad():
        entropies = torch.special.entr(model(x).softmax(-1)).sum(-1)
        residuals = torch.sigmoid(model.a + model.b * entropies) - missing
        expected = torch.stack([residuals.mean(), (residuals * entropies).mean()])
    return {
        "a_grad": float(gradients[0]),
        "a_expected": float(expected[0]),
        "b_grad": float(gradients[1]),
        "b_expected": float(expected[1]),
        "passed": torch.allclose(gradients, expected, rtol=1e-9, atol=0),
    }


def study(missingness_lr: float = 0.1) -> Study:
    """a and b have their own learning rate, since at the network's they barely move."""
    return Study(
        "joint_missingness",
        uncertainty_missingness_classification,
        Arm("labelled rows only", lambda data: MlpTiny(data.inputs, data.outputs)),
        Arm(
            "joint likelihood",
            JointModel,
            loss=joint_loss,
            groups=lambda model: [{"params": [model.a, model.b], "lr": missingness_lr, "wd": 0.0}],
        ),
        signature=Signature(
            "The learned b is positive, and on held-out rows the slope of missingness on the model's entropy "
            "has a mean z score above 2.",
            measure,
            judge,
        ),
        math_check=math_check,
        grid={"lr": [0.003, 0.01, 0.03], "wd": [0.0, 1e-4]},
        epochs=12,
        model_name="mlp_tiny",
        limitations="The generator drops labels by the very rule that the idea assumes. The baseline's "
        "entropy predicts missingness too, so the signature shows that the effect exists, not that it helps.",
    )
