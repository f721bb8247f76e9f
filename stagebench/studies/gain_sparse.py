"""Does attention along a gain-sparse graph on the positions forecast better than dense attention?"""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from stagebench import Arm, Cyclic, GainGraph, Pattern, Run, Signature, Splits, Study
from stagebench.models import TransformerTiny
from stagebench.tracks.synthetic import sequence

ACTIVE_GRADIENT = 1e-4  # a position counts as active if its mean absolute gradient is above this
PROBE_ROWS = 16


def positions(data: Splits) -> int:
    return data.train[0].shape[1]


def transformer(
    data: Splits, pattern: Pattern | None = None, labels: Tensor | None = None
) -> TransformerTiny:
    return TransformerTiny(data.inputs, data.outputs, positions(data), pattern=pattern, labels=labels)


def on_graph(data: Splits, graph: GainGraph, label_bias: bool) -> TransformerTiny:
    return transformer(data, graph.pattern(), graph.pair_gains() if label_bias else None)


def heaviest(weights: Tensor, edges: int) -> Pattern:
    """Each position itself, and the `edges` pairs that weigh most in their two directions together."""
    both_ways = (weights + weights.T).double()
    first, second = torch.triu_indices(len(weights), len(weights), offset=1)
    kept = both_ways[first, second].argsort(descending=True, stable=True)[:edges]
    mask = torch.eye(len(weights), dtype=torch.bool)
    mask[first[kept], second[kept]] = True
    return Pattern.from_mask(mask | mask.T)


@torch.no_grad()
def mean_attention(dense: Any, x: Tensor) -> Tensor:
    """[queries, keys]: a dense model's attention weights, averaged over rows, heads and layers."""
    states = dense.embed(x.to(dense.positions.device)) + dense.positions
    weights = []
    for layer in dense.layers:
        weights.append(layer.self_attn(states, states, states)[1].mean(0))
        states = layer(states)
    return torch.stack(weights).mean(0).cpu()


def random_weights(data: Splits, seed: int) -> Tensor:
    return torch.rand(positions(data), positions(data), generator=torch.Generator().manual_seed(seed))


def nearness(data: Splits, seed: int) -> Tensor:
    """Nearer pairs weigh more; chance decides among those at the same distance."""
    at = torch.arange(positions(data))
    return random_weights(data, seed) - (at - at[:, None]).abs()


def input_reach(model: torch.nn.Module, x: Tensor) -> dict[str, float]:
    x = x.clone().requires_grad_()
    per_position = torch.autograd.grad(model(x).sum(), x)[0].abs().mean((0, 2))
    return {
        "input_gradient_mean": float(per_position.mean()),
        "input_gradient_active_fraction": float((per_position > ACTIVE_GRADIENT).float().mean()),
    }


def judge(baseline: list[dict[str, Any]], idea: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    observed = {
        f"{arm}_{figure}": fmean(seed[figure] for seed in seeds)
        for figure in ("input_gradient_mean", "input_gradient_active_fraction")
        for arm, seeds in (("baseline", baseline), ("idea", idea))
    }
    reaches = observed["idea_input_gradient_active_fraction"] >= 0.95
    comparable = observed["idea_input_gradient_mean"] >= 0.5 * observed["baseline_input_gradient_mean"]
    graphs = {key: idea[0][key] for key in ("gain_edges", "nodes")}
    graphs["candidates_refused"] = sum(seed["candidates_refused"] for seed in idea)
    return observed | graphs, reaches and comparable


def study(edges: int = 51, group_order: int = 4, label_bias: bool = False) -> Study:
    """`label_bias` adds a learned score bias per head and gain, the gains' only way into the model."""
    group = Cyclic(group_order)

    def graph(data: Splits, seed: int) -> GainGraph:
        return GainGraph.random(positions(data), group, edges, seed)

    def tight_graph(data: Splits, seed: int) -> GainGraph:
        most = 2 * positions(data) - (1 if group.order > 1 else 3)
        return GainGraph.random(positions(data), group, most, seed)

    def pruned(data: Splits, source: Run) -> TransformerTiny:
        return transformer(data, heaviest(mean_attention(source.model, data.train[0][:256]), edges))

    def measure(run: Run, data: Splits) -> dict[str, Any]:
        drawn = graph(data, run.seed)
        counts = {"gain_edges": len(drawn.edges), "nodes": drawn.n, "candidates_refused": drawn.refused}
        return input_reach(run.model, data.test[0][:PROBE_ROWS]) | counts

    dense = Arm("dense attention", lambda data: transformer(data))
    return Study(
        "gain_sparse",
        sequence,
        dense,
        Arm("gain-sparse attention", lambda data, seed: on_graph(data, graph(data, seed), label_bias)),
        controls=[
            Arm("magnitude pruning", pruned, source=dense),
            Arm(
                "random graph",
                lambda data, seed: transformer(data, heaviest(random_weights(data, seed), edges)),
            ),
            Arm("band", lambda data, seed: transformer(data, heaviest(nearness(data, seed), edges))),
            Arm("tight graph", lambda data, seed: on_graph(data, tight_graph(data, seed), label_bias)),
            Arm(
                "no label bias" if label_bias else "label bias",
                lambda data, seed: on_graph(data, graph(data, seed), not label_bias),
            ),
        ],
        signature=Signature(
            "Under sparse attention at least 95% of the input positions still reach the forecast, with a "
            "mean input gradient of at least half the dense model's.",
            measure,
            judge,
        ),
        epochs=15,
        model_name="transformer_tiny",
        limitations="At 51 edges on 32 positions the sparsity count almost never binds, and without the "
        "label bias the gains do not reach the model, so a win is a win for sparsity. The controls show "
        "whether the gains add to it. The head reads every position, so the signature is easy to confirm.",
    )
