"""Does a multi-task model do better with one trunk for each cluster of tasks whose gradients agree?"""

from copy import deepcopy
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from stagebench import Arm, Handle, InputError, Run, Signature, Splits, Study
from stagebench.models import MlpTiny
from stagebench.tracks.synthetic import correlated_multitask_regression


class Partitioned(nn.Module):
    """A copy of the shared trunk for each cluster, with that cluster's rows of the head."""

    def __init__(self, shared: Any, clusters: np.ndarray) -> None:
        super().__init__()
        self.tasks = [np.flatnonzero(clusters == cluster).tolist() for cluster in np.unique(clusters)]
        self.trunks = nn.ModuleList(deepcopy(shared.features) for _ in self.tasks)
        self.heads = nn.ModuleList(nn.Linear(shared.head.in_features, len(tasks)) for tasks in self.tasks)
        for head, tasks in zip(self.heads, self.tasks, strict=True):
            head.load_state_dict({name: rows[tasks] for name, rows in shared.head.state_dict().items()})
        self.task_order: Tensor
        self.register_buffer("task_order", torch.from_numpy(np.concatenate(self.tasks).argsort()))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [head(trunk(x)) for trunk, head in zip(self.trunks, self.heads, strict=True)]
        return torch.cat(outputs, dim=1)[:, self.task_order]

    def origin(self, name: str) -> str | tuple[str, list[int]]:
        """The shared model's parameter, or its rows, whose Adam state this parameter inherits."""
        part, cluster, rest = name.split(".", 2)
        return f"features.{rest}" if part == "trunks" else (f"head.{rest}", self.tasks[int(cluster)])


def task_cosines(model: nn.Module, x: Tensor, y: Tensor) -> np.ndarray:
    """[tasks, tasks]: cosines between the tasks' trunk gradients. Tasks on different trunks get exactly 0."""
    trunk = [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]
    losses = (model(x) - y).square().mean(0)
    gradients = [parameters_to_vector(torch.autograd.grad(loss, trunk, retain_graph=True)) for loss in losses]
    directions = nn.functional.normalize(torch.stack(gradients))
    return (directions @ directions.T).double().numpy(force=True)


def cut_spanning_tree(distances: np.ndarray, smallest_gap: float) -> np.ndarray:
    """Cuts the mutual-reachability minimum spanning tree at the largest gap between its edge lengths.

    If no gap exceeds `smallest_gap`, the tasks stay in one cluster.
    """
    core = np.sort(distances, axis=1)[:, 1]  # to the nearest neighbour
    reachability = np.maximum(distances, np.maximum.outer(core, core))
    tree = minimum_spanning_tree(1 + reachability).toarray()  # SciPy takes a length of 0 for no edge
    lengths = np.sort(tree[tree > 0])
    gaps = np.diff(lengths)
    if gaps.max(initial=0) > smallest_gap:
        tree[tree > lengths[gaps.argmax()]] = 0
    return connected_components(tree, directed=False)[1]


def hdbscan(distances: np.ndarray) -> np.ndarray:
    """A task that HDBSCAN calls noise joins its nearest cluster."""
    from sklearn.cluster import HDBSCAN

    found = HDBSCAN(min_cluster_size=2, min_samples=2, metric="precomputed", copy=True).fit_predict(distances)
    members = np.flatnonzero(found >= 0)
    if not len(members):
        return np.zeros_like(found)
    return np.where(found >= 0, found, found[members[distances[:, members].argmin(1)]])


def probe(run: Handle, steps: int) -> np.ndarray:
    """Trains the shared trunk, and returns 1 - cosine between the tasks, averaged over the last epoch."""
    measured = min(steps, run.steps_per_epoch)
    run.train(steps - measured)
    cosines = []
    for _ in range(measured):
        cosines.append(task_cosines(run.model, *run.batch()))
        run.train(1)
    distances = (1 - np.nan_to_num(np.mean(cosines, axis=0))).clip(min=0)
    np.fill_diagonal(distances, 0)
    return (distances + distances.T) / 2


def split_and_finish(run: Handle, clusters: np.ndarray) -> None:
    run.notes.update(clusters=clusters.tolist(), probe_steps=run.step)
    model = Partitioned(run.model, clusters)
    run.replace(model, source=model.origin)
    run.train()


def widened(data: Splits, source: Run) -> MlpTiny:
    """A shared trunk with as many parameters as the partitioned model of this seed."""
    wanted = sum(parameter.numel() for parameter in source.model.parameters())
    # width² + (inputs + outputs + 2) width + outputs = wanted
    width = np.roots([1, data.inputs + data.outputs + 2, data.outputs - wanted]).max()
    return MlpTiny(data.inputs, data.outputs, round(width))


def adjusted_rand_index(found: list[int], true: list[int]) -> float:
    """1 for the same partition and 0 on average for a random one; also 0 where both are trivial."""
    pairs = np.triu_indices(len(true), k=1)
    together, should_be = (np.equal.outer(labels, labels)[pairs] for labels in (found, true))
    chance = together.mean() * should_be.mean()
    room = (together.mean() + should_be.mean()) / 2 - chance
    return float(((together & should_be).mean() - chance) / room) if room else 0.0


def measure(run: Run, data: Splits) -> dict[str, Any]:
    cosines = task_cosines(run.model, *data.test)
    conflicts = cosines[np.triu_indices(len(cosines), k=1)] < 0
    return {"conflict_rate": float(conflicts.mean()), "true_groups": data.info["groups"], **run.notes}


def judge(baseline: list[dict[str, Any]], idea: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    before, after = (fmean(seed["conflict_rate"] for seed in arm) for arm in (baseline, idea))
    match = fmean(adjusted_rand_index(seed["clusters"], seed["true_groups"]) for seed in idea)
    observed = {
        "baseline_conflict_rate": before,
        "idea_conflict_rate": after,
        "adjusted_rand_index": match,
        "clusters": [seed["clusters"] for seed in idea],
        "true_groups": [seed["true_groups"] for seed in idea],
        "probe_steps": idea[0]["probe_steps"],
    }
    return observed, after < before and match >= 0.7


def study(probe_epochs: int = 4, clustering: str = "mst", smallest_gap: float = 0.1) -> Study:
    """A run that is no longer than `probe_epochs` probes for half of its steps."""
    clusterings = {"mst": lambda distances: cut_spanning_tree(distances, smallest_gap), "hdbscan": hdbscan}
    if clustering not in clusterings:
        raise InputError(f"unknown clustering {clustering!r}; choose from {', '.join(clusterings)}")
    if probe_epochs < 1:
        raise InputError(f"probe_epochs must be at least 1, not {probe_epochs}")

    def probe_then_partition(run: Handle) -> None:
        steps = probe_epochs * run.steps_per_epoch
        distances = probe(run, steps if steps < run.steps else (run.steps + 1) // 2)
        split_and_finish(run, clusterings[clustering](distances))

    def partition_at_random(run: Handle, source: Run) -> None:
        run.train(source.notes["probe_steps"])
        split_and_finish(run, np.random.default_rng([run.seed, 1]).permutation(source.notes["clusters"]))

    idea = Arm("partitioned trunk", procedure=probe_then_partition)
    return Study(
        "partitioned_trunk",
        correlated_multitask_regression,
        Arm("shared trunk", lambda data: MlpTiny(data.inputs, data.outputs)),
        idea,
        controls=[
            Arm("random partition", procedure=partition_at_random, source=idea),
            Arm("widened trunk", widened, source=idea, copy_init=True),
        ],
        signature=Signature(
            "Fewer pairs of tasks share a trunk and have a negative gradient cosine, and the clusters found "
            "match the true groups with a mean adjusted Rand index of 0.7 or more.",
            measure,
            judge,
        ),
        epochs=12,
        model_name="mlp_tiny",
        limitations="Each cluster adds a trunk, so the idea has more parameters than the baseline; the "
        "widened control matches them. The task groups are planted by the generator.",
    )
