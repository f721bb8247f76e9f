"""Muon and Lion against AdamW, on the six tasks of the standard suite."""

import torch
from muon import Muon

from stagebench import Arm, standard_suite


class Lion(torch.optim.Optimizer):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023."""

    def __init__(self, parameters, lr, weight_decay=0.1):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = momentum.lerp(weight.grad, 0.1).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                momentum.lerp_(weight.grad, 0.01)


def lion(model, lr, wd=0.01):
    """Its authors advise as little as a tenth of AdamW's rate, with as many times the decay."""
    return Lion(model.parameters(), lr / 10, wd * 10)


def muon(model, lr, wd=0.01, beta2=0.999):
    hidden = [weight for weight in model.body.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if not any(weight is each for each in hidden)]
    return [Muon(hidden, lr, wd), torch.optim.AdamW(others, lr, (0.9, beta2), weight_decay=wd)]


def study():
    return standard_suite("optimisers", idea=[Arm("Muon", optimizer=muon), Arm("Lion", optimizer=lion)])
