"""The three reference models as hand-written functions under torch.func.vmap, with one fused Adam."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.models import LEARNING_RATE, Workload
from bench.peers.loops import Job
from stagebench.models import MlpTiny, RnnSmall, TransformerTiny

Weights = dict[str, Tensor]
HEADS, LAYERS = 2, 2


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def norm(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def mlp(w: Weights, x: Tensor) -> Tensor:
    return linear(w, "head", linear(w, "features.2", linear(w, "features.0", x).relu()).relu())


def gru(w: Weights, x: Tensor) -> Tensor:
    h = x.new_zeros(len(x), w["gru.weight_hh_l0"].shape[1])
    for step in x.unbind(1):
        x_reset, x_update, x_new = F.linear(step, w["gru.weight_ih_l0"], w["gru.bias_ih_l0"]).chunk(3, -1)
        h_reset, h_update, h_new = F.linear(h, w["gru.weight_hh_l0"], w["gru.bias_hh_l0"]).chunk(3, -1)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        h = new + (x_update + h_update).sigmoid() * (h - new)
    return linear(w, "head", h)


def transformer(w: Weights, x: Tensor) -> Tensor:
    x = linear(w, "embed", x) + w["positions"]
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        packed = F.linear(x, w[f"{layer}.self_attn.in_proj_weight"], w[f"{layer}.self_attn.in_proj_bias"])
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in packed.chunk(3, -1))
        mixed = (((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        x = norm(w, f"{layer}.norm1", x + linear(w, f"{layer}.self_attn.out_proj", mixed))
        hidden = linear(w, f"{layer}.linear1", x).relu()
        x = norm(w, f"{layer}.norm2", x + linear(w, f"{layer}.linear2", hidden))
    return linear(w, "head", x.flatten(1))


FORWARD = {MlpTiny: mlp, RnnSmall: gru, TransformerTiny: transformer}


def functional(workload: Workload, seeds: Sequence[int], steps: int) -> Job:
    """Each run has its own copy of a batch, as it must where seeds shuffle differently."""
    models = []
    for seed in seeds:
        torch.manual_seed(seed)
        models.append(workload.make_model())
    weights = torch.func.stack_module_state(models)[0]
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True)
    x, y = workload.data()
    batches = torch.arange(len(x)).expand(len(seeds), -1).split(workload.batch_size, 1)
    stacked_loss = torch.func.vmap(lambda w, x, y: F.mse_loss(FORWARD[type(models[0])](w, x), y))

    def job() -> list[float]:
        losses = []
        for step in range(steps):
            rows = batches[step % len(batches)]
            optimizer.zero_grad()
            values = stacked_loss(weights, x[rows], y[rows])
            values.sum().backward()
            optimizer.step()
            losses.append(values[0].detach())
        return torch.stack(losses).tolist()

    return job
