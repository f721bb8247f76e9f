"""Does a cyclic learning rate help if a guard lowers it whenever one period amplifies a perturbation?"""

from dataclasses import dataclass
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


def weights(run: Handle) -> Tensor:
    return parameters_to_vector(run.model.parameters()).detach().double()


def shift(model: nn.Module, offset: Tensor) -> None:
    parameters = list(model.parameters())
    for parameter, part in zip(parameters, offset.split([p.numel() for p in parameters]), strict=True):
        parameter.detach().add_(part.view_as(parameter).to(parameter))


@dataclass(frozen=True)
class Guard:
    cycle: tuple[float, ...] = (1.0, 1.5, 1.0, 0.5)  # factors on the learning rate, one per step
    checks: int = 2  # evenly spaced over the run
    iterations: int = 4  # how often a check carries the perturbation through the period
    perturbation: float = 1e-3  # its norm; a smaller one drowns in fp32 rounding
    lowest_scale: float = 0.1

    def __post_init__(self) -> None:
        for name in ("checks", "iterations", "perturbation", "lowest_scale"):
            if getattr(self, name) <= 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        if not all(isinstance(factor, int | float) and factor >= 0 for factor in self.cycle):
            raise InputError(f"cycle must list factors of 0 or more, not {self.cycle}")

    def schedule(self, step: int, steps: int) -> float:
        return self.cycle[step % len(self.cycle)]

    def train(self, run: Handle, target: float) -> None:
        scale, measured = 1.0, []
        for check in self.check_steps(run):
            run.train(check - run.step, lr_factor=scale)
            measured.append(self.phase_gains(run, scale))
            if (gamma := prod(measured[-1])) > target:
                scale = max(self.lowest_scale, scale * target / gamma)
        run.notes.update(phase_gains=measured, final_scale=scale, target=target)
        run.train(lr_factor=scale)

    def decay_blindly(self, run: Handle, target: float) -> None:
        """What `train` does if it finds γ = 1 at each check."""
        for done, until in enumerate([*self.check_steps(run), run.steps]):
            run.train(until - run.step, lr_factor=max(self.lowest_scale, min(1.0, target) ** done))

    def check_steps(self, run: Handle) -> list[int]:
        return [run.steps * check // (self.checks + 1) for check in range(1, self.checks + 1)]

    def phase_gains(self, run: Handle, scale: float) -> list[float]:
        """How much each phase of the cycle stretches the direction that the next period stretches most.

        A random direction lies almost wholly in the flat ones, so it is carried through again and again.
        """
        unperturbed = self.one_period(run.fork(), scale)
        direction = torch.randn(unperturbed.shape[1], generator=torch.Generator().manual_seed(run.seed))
        for _ in range(self.iterations):
            fork = run.fork()
            shift(fork.model, self.perturbation * direction / direction.norm())
            gaps = self.one_period(fork, scale) - unperturbed
            direction, norms = gaps[-1], gaps.norm(dim=1)
            if not norms.isfinite().all() or norms[0] == 0:  # the weights have grown beyond measuring
                return [inf] * len(self.cycle)
            if norms[-1] == 0:
                return [0.0] * len(self.cycle)
        return (norms[1:] / norms[:-1]).roll(run.step).tolist()  # a check may fall in mid-cycle

    def one_period(self, fork: Handle, scale: float) -> Tensor:
        """[period + 1, parameters]: the weights before and after each of the period's steps."""
        path = [weights(fork)]
        for _ in self.cycle:
            fork.train(1, lr_factor=scale)
            path.append(weights(fork) * (inf if fork.diverged else 1))
        return torch.stack(path)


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
    curvatures, lr, guard = torch.tensor([[1.0, 2.0, 5.0, 10.0, 26.0]]), 0.1, Guard(iterations=8)

    def at_the_minimum() -> nn.Module:
        return nn.ParameterDict({"w": nn.Parameter(torch.zeros(curvatures.shape[1]))})

    (run,) = train(
        at_the_minimum,
        (curvatures,),
        loss=lambda model, h: (h * model["w"].square()).sum() / 2,
        seeds=[0],
        grid={"lr": [lr]},
        optimizer="sgd",
        schedule=guard.schedule,
        procedure=lambda run: run.notes.update(gamma=prod(guard.phase_gains(run, 1.0))),
    )
    exact = max(abs(prod(1 - lr * phase * h for phase in guard.cycle)) for h in curvatures[0].tolist())
    error = abs(run.notes["gamma"] / exact - 1)
    return {
        "spectral_radius": exact,
        "estimated_gamma": run.notes["gamma"],
        "relative_error": error,
        "passed": error < 0.01,
    }


def study(
    cycle: tuple[float, ...] = Guard.cycle,
    checks: int = Guard.checks,
    iterations: int = Guard.iterations,
    perturbation: float = Guard.perturbation,
    lowest_scale: float = Guard.lowest_scale,
) -> Study:
    guard = Guard(cycle, checks, iterations, perturbation, lowest_scale)
    target = {"target": [0.95]}
    return Study(
        "lyapunov_guard",
        dynamics,
        Arm("constant rate", lambda data: RnnSmall(data.inputs, data.outputs)),
        Arm("guarded cycle", schedule=guard.schedule, procedure=guard.train, grid=target),
        controls=[
            Arm("cycle alone", schedule=guard.schedule),
            Arm(
                "cycle with blind decay", schedule=guard.schedule, procedure=guard.decay_blindly, grid=target
            ),
        ],
        signature=Signature(
            "On most seeds the period's gain γ exceeds the target at the first check, and the guard has "
            "brought it to the target by the last.",
            measure,
            judge,
        ),
        math_check=math_check,
        epochs=8,
        model_name="rnn_small",
        limitations="A network's flat directions keep γ at 1 or above, so a target below 1 is out of reach "
        "and the guard acts as a decay. Only the parameters are perturbed, not Adam's moments, and a few "
        "power iterations can understate γ.",
    )
