"""Two optimisers at once: Muon for the hidden matrices and Adam for the rest, against Adam alone."""

import torch

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


def orthogonalised(matrix):
    """Five Newton-Schulz steps. torch.optim.Muon takes them in bfloat16, which is slow on many CPUs."""
    if matrix.shape[0] > matrix.shape[1]:  # the same result, from the smaller Gram matrix
        return orthogonalised(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices, lr, weight_decay=0.0):
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.05)
                update = orthogonalised(weight.grad.lerp(momentum, 0.95).flatten(1))  # a kernel as a matrix
                size = 0.2 * max(update.shape) ** 0.5  # about that of Adam's step
                weight -= group["lr"] * (size * update.reshape(weight.shape) + group["weight_decay"] * weight)


def muon_and_adam(model, lr):
    matrices = [weight for weight in model.features.parameters() if weight.ndim == 2]
    biases = [weight for weight in model.features.parameters() if weight.ndim == 1]
    return [Muon(matrices, lr), torch.optim.Adam([*biases, *model.head.parameters()], lr)]


study = Study(
    "muon",
    digits_track(),
    baseline=Arm("Adam", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=Arm("Muon", optimizer=muon_and_adam),
)
