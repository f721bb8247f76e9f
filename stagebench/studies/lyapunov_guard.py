"""Does a cyclic learning rate help if a guard lowers it whenever one period amplifies a perturbation?"""

from math import inf, prod
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from stagebench import Arm, Handle, InputError, Run, Signature, Splits, Study, train
from stagebench.models import RnnSmall
from stagebench.tracks.synthetic import dynamics

CYCLE = (1.0, 1.5, 1.0, 0.5)
PERTURBATION = 1e-3  # its norm; a smaller one drowns in fp32 rounding
LOWEST_SCALE = 0.1


def cycle(step: int, steps: int) -> float:
    return CYCLE[step % len(CYCLE)]


def weights(run: Handle) -> Tensor:
    return parameters_to_vector(run.model.parameters()).detach().double()


def one_period(run: Handle, scale: float, offset: Tensor | None = None) -> Tensor:
    """[period + 1, parameters]: the weights of a fork, shifted by `offset`, before and after each step."""
    fork = run.fork()
    if offset is not None:
        parameters = list(fork.model.parameters())
        for parameter, part in zip(parameters, offset.split([p.numel() for p in parameters]), strict=True):
            parameter.detach().add_(part.view_as(parameter).to(parameter))
    path = [weights(fork)]
    for _ in CYCLE:
        fork.train(1, lr_factor=scale)
        path.append(weights(fork) * (inf if fork.diverged else 1))
    return torch.stack(path)


def phase_gains(run: Handle, scale: float, iterations: int) -> list[float]:
    """How much each of the next period's steps stretches the direction that the period stretches most.

    A random direction lies almost wholly in the flat ones, so it is carried through again and again.
    """
    unperturbed = one_period(run, scale)
    direction = torch.randn(unperturbed.shape[1], generator=torch.Generator().manual_seed(run.seed))
    for _ in range(iterations):
        gaps = one_period(run, scale, PERTURBATION * direction / direction.norm()) - unperturbed
        direction, norms = gaps[-1], gaps.norm(dim=1)
        if not norms.isfinite().all() or norms[0] == 0:  # the weights have grown beyond measuring
            return [inf] * len(CYCLE)
        if norms[-1] == 0:
            return [0.0] * len(CYCLE)
    return (norms[1:] / norms[:-1]).tolist()


def checks(run: Handle) -> tuple[int, int]:
    return run.steps // 3, 2 * run.steps // 3


def guard(run: Handle, target: float, iterations: int) -> None:
    scale, measured = 1.0, []
    for check in checks(run):
        run.train(check - run.step, lr_factor=scale)
        gains = phase_gains(run, scale, iterations)
        measured.append(gains)
        if prod(gains) > target:
            scale = max(LOWEST_SCALE, scale * target / prod(gains))
    run.notes.update(phase_gains=measured, final_scale=scale, target=target)
    run.train(lr_factor=scale)


def blind_decay(run: Handle, target: float) -> None:
    """What the guard does if it finds γ = 1 at each check."""
    for done, until in enumerate((*checks(run), run.steps)):
        run.train(until - run.step, lr_factor=max(LOWEST_SCALE, min(1.0, target) ** done))


def measure(run: Run, data: Splits) -> dict[str, Any]:
    return dict(run.notes)


def judge(baseline: list[dict[str, Any]], idea: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    gains = np.array([seed["phase_gains"] for seed in idea], dtype=float)  # [seeds, checks, phases]
    gamma, target = gains.prod(axis=2), idea[0]["target"]
    tamed = int(((gamma[:, 0] > target) & (gamma[:, -1] <= target)).sum())
    observed = {
        "target": target,
        "median_gamma_at_each_check": np.median(gamma, axis=0).tolist(),
        "median_phase_gains_at_each_check": np.median(gains, axis=0).tolist(),
        "mean_final_scale": fmean(seed["final_scale"] for seed in idea),
        "seeds_brought_to_target": tamed,
    }
    return observed, tamed > len(idea) / 2


def math_check() -> dict[str, Any]:
    """Gradient descent on ½ Σ h w² multiplies each w by Π (1 − lr · phase · h) in a period."""
    curvatures, lr = torch.tensor([[1.0, 2.0, 5.0, 10.0, 26.0]]), 0.1

    def at_the_minimum() -> nn.Module:
        return nn.ParameterDict({"w": nn.Parameter(torch.zeros(curvatures.shape[1]))})

    (run,) = train(
        at_the_minimum,
        (curvatures,),
        loss=lambda model, h: (h * model["w"].square()).sum() / 2,
        seeds=[0],
        grid={"lr": [lr]},
        optimizer="sgd",
        schedule=cycle,
        procedure=lambda run: run.notes.update(gamma=prod(phase_gains(run, 1.0, iterations=8))),
    )
    exact = max(abs(prod(1 - lr * phase * h for phase in CYCLE)) for h in curvatures[0].tolist())
    error = abs(run.notes["gamma"] / exact - 1)
    return {
        "spectral_radius": exact,
        "estimated_gamma": run.notes["gamma"],
        "relative_error": error,
        "passed": error < 0.01,
    }


def study(iterations: int = 4) -> Study:
    """`iterations` is how often a check carries the perturbation through the period."""
    if iterations < 1:
        raise InputError(f"iterations must be at least 1, not {iterations}")
    target = {"target": [0.95]}
    return Study(
        "lyapunov_guard",
        dynamics,
        Arm("constant rate", lambda data: RnnSmall(data.inputs, data.outputs)),
        Arm(
            "guarded cycle",
            schedule=cycle,
            procedure=lambda run, target: guard(run, target, iterations),
            grid=target,
        ),
        controls=[
            Arm("cycle alone", schedule=cycle),
            Arm("cycle with blind decay", schedule=cycle, procedure=blind_decay, grid=target),
        ],
        signature=Signature(
            "On most seeds the period's gain γ exceeds the target at the first check, and the guard has "
            "brought it to the target by the second.",
            measure,
            judge,
        ),
        math_check=math_check,
        epochs=8,
        protocol="stage2",
        model_name="rnn_small",
        limitations="A network's flat directions keep γ at 1 or above, so a target below 1 is out of reach "
        "and the guard acts as a decay. Only the parameters are perturbed, not Adam's moments, and a few "
        "power iterations can understate γ.",
    )
