"""Node classification on one graph. The model sees all its features and edges, and no label."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.command import print_note
from stagebench_kernels.errors import InputError

from .cut import SPLITS, TEST, TRAIN, VALIDATION, Cut, Ties
from .memory_check import require_memory
from .npz import npz_names, read_npz
from .splitting import as_array, as_floats, as_groups, as_numpy, numbered_labels, split_named
from .supervised import check_metric, logits_of, supervised_track
from .track import Splits, Track

_NEEDED = ("x", "y", "edge_index")
_MASKS = {
    "train_mask": TRAIN,
    **dict.fromkeys(("val_mask", "valid_mask", "validation_mask"), VALIDATION),
    "test_mask": TEST,
}
_OF_EDGES = ("edge_weight", "edge_attr")
_FIELDS = (*_NEEDED, *_MASKS, *_OF_EDGES)
_UNUSED = -1


@dataclass(frozen=True, eq=False)
class GraphSplits(Splits):
    """A split has nodes and their labels.

    The training nodes are one row, so that an epoch is one step on the whole graph. Each held-out node is a
    row of its own, so that any of them can be scored.
    """

    @property
    def inputs(self) -> int:
        return self.info["x"].shape[1]


def graph_track(source: Any, *, groups: Any = None, metric: str = "loss", name: str | None = None) -> Track:
    """Classify a graph's nodes. `model(x, edge_index)` gives [nodes, classes]; an epoch is one step.

    source: an NPZ file, a dict, or an object such as PyTorch Geometric's `Data`, with `x`, `y`, `edge_index`
        and any of `train_mask`, `val_mask` and `test_mask`. A missing split is cut from the training nodes.
    groups: an id for each node. Nodes with one id share their split.
    metric: "loss" (cross-entropy) or "accuracy".
    """
    check_metric("classification", metric)
    if is_file := isinstance(source, str | PathLike):
        names = npz_names(source)
        fields = read_npz(source, (name for name in names if name in _FIELDS))
    else:
        found = (
            source if isinstance(source, Mapping) else {name: getattr(source, name, None) for name in _FIELDS}
        )
        fields = {str(name): values for name, values in found.items() if values is not None}
        names = list(fields)
    try:
        _check_names(names)
        data = _splits(fields, groups)
    except InputError as error:
        raise InputError(f"{source}: {error}" if is_file else str(error)) from None
    name = name or (Path(source).stem if is_file else "graph")
    track = supervised_track(name, data, "classification", metric)

    def on_nodes(score: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_score_nodes, score, data.info["x"], data.info["edge_index"])

    side_metrics = {name: on_nodes(score) for name, score in track.side_metrics.items()}
    return replace(
        track,
        loss=on_nodes(track.loss),
        metric=track.metric and on_nodes(track.metric),
        side_metrics=side_metrics,
    )


def _score_nodes(
    score: Callable[..., Any], x: Tensor, edge_index: Tensor, model: nn.Module, nodes: Tensor, y: Tensor
) -> Any:
    """The graph is no part of the batch, so what depends on it alone is worked out once."""
    versions = x._version, edge_index._version
    scores = logits_of(model(x.to(nodes.device), edge_index.to(nodes.device)))
    if versions != (x._version, edge_index._version):
        raise InputError("the model changes x or edge_index in place, which would spoil every later step")
    if scores.ndim != 2 or len(scores) != len(x):
        raise InputError(
            f"the model gives {list(scores.shape)}, but must score each node: [{len(x)}, classes]"
        )
    return score(lambda chosen: scores[chosen], nodes.flatten(), y.flatten())


def _check_names(names: list[str]) -> None:
    if missing := [name for name in _NEEDED if name not in names]:
        raise InputError(
            f"a graph needs the arrays x, y and edge_index, and this one has no {' or '.join(missing)}; "
            f"it has {', '.join(names) or 'none'}"
        )
    masked = {_MASKS[name] for name in names if name in _MASKS}
    for name in names:
        if _is_split(name) and (split := split_named(name)) is not None and split not in masked:
            mask = next(mask for mask in _MASKS if _MASKS[mask] == split)
            raise InputError(
                f"{name} would not be used, and the {SPLITS[split]} nodes would be others: give them as "
                f"{mask}, True or False for each node"
            )


def _is_split(name: str) -> bool:
    return name.lower().endswith(("mask", "masks", "idx")) or name.lower().startswith(("idx", "mask"))


def _splits(fields: dict[str, Any], groups: Any) -> GraphSplits:
    x = _features(fields["x"])
    edge_index = _edges(fields["edge_index"], len(x))
    y, labelled = _node_labels(fields["y"], len(x))
    splits = _node_splits(fields, labelled)
    nodes = np.flatnonzero(splits != _UNUSED)

    def describe(row: int) -> str:
        return f"node {nodes[row]}"

    labels, y = numbered_labels(y[nodes], splits[nodes], describe)
    ids = as_groups(groups, len(x))
    ties = Ties(None if ids is None else ids[nodes])
    rows, row_groups, notes = Cut().parts(splits[nodes], y, ties, describe)
    for text in notes:
        print_note(text)
    train = nodes[rows[TRAIN]][None], y[rows[TRAIN]][None]
    validation, test = ((nodes[own], y[own]) for own in rows[VALIDATION:])
    info = {"labels": labels, "x": x, "edge_index": edge_index}
    info |= {name: _of_edges(name, fields[name], edge_index) for name in _OF_EDGES if name in fields}
    return GraphSplits(train, validation, test, classes=len(labels), info=info, **row_groups)


def _features(x: Any) -> Tensor:
    if len(shape := getattr(x, "shape", ())) == 2:
        require_memory(f"x of the shape {list(shape)}", 4 * math.prod(shape), "use fewer nodes or features")
    x = as_array("x", x.to_dense() if isinstance(x, Tensor) else x.toarray() if hasattr(x, "toarray") else x)
    if x.ndim > 2 or x.dtype.kind == "U":
        raise InputError(
            f"x must be numbers of the shape [nodes, features], not {x.dtype} of {list(x.shape)}"
        )
    return as_floats(x.reshape(len(x), -1).copy())


def _edges(given: Any, nodes: int) -> Tensor:
    if 0 in getattr(given, "shape", ()):
        raise InputError("edge_index has no edge: for nodes without a graph, see track_from_arrays")
    edges = as_array("edge_index", given)
    if edges.ndim != 2 or 2 not in edges.shape or edges.dtype.kind not in "iuf":
        raise InputError(f"edge_index must be node numbers of the shape [2, edges], not {list(edges.shape)}")
    edges = edges if len(edges) == 2 else edges.T
    if len(wrong := np.flatnonzero(((edges < 0) | (edges >= nodes) | (edges % 1 != 0)).any(0))):
        tail, head = edges[:, wrong[0]].tolist()
        hint = "; if they are counted from 1, subtract 1" * bool(edges.min() >= 1 and edges.max() == nodes)
        raise InputError(
            f"edge {wrong[0]} of edge_index goes from {tail} to {head}, but the nodes are 0 to "
            f"{nodes - 1}{hint}"
        )
    return torch.from_numpy(np.array(edges, np.int64, order="C"))


def _of_edges(name: str, given: Any, edge_index: Tensor) -> Tensor:
    values = as_array(name, given)
    if len(values) != edge_index.shape[1] or values.dtype.kind == "U":
        raise InputError(
            f"{name} must have numbers for each of the {edge_index.shape[1]:,} edges, not {values.dtype} of "
            f"{list(values.shape)}"
        )
    print_note(f"a model is called with x and edge_index alone; it finds {name} in data.info")
    return as_floats(values.copy())


def _node_labels(given: Any, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """And which nodes have one. NaN marks a node without, as does a negative number unless all are ±1."""
    y = as_numpy(given)
    if y.shape not in ((nodes,), (nodes, 1)):
        raise InputError(
            f"y must have one label for each of the {nodes:,} nodes, not the shape {list(y.shape)}"
        )
    y = as_array("y", np.where(np.isnan(y), -2, y) if y.dtype.kind == "f" else y).reshape(-1)
    if y.dtype.kind == "U":
        return y, y != ""
    return y, (y >= 0) | ((y == -1) & (set(y[y >= -1].tolist()) == {-1, 1}))


def _node_splits(fields: dict[str, Any], labelled: np.ndarray) -> np.ndarray:
    """Without a training mask, every labelled node that is in no other split is for training."""
    splits = np.full(len(labelled), _UNUSED)
    for name in (name for name in _MASKS if name in fields):
        mask = as_array(name, fields[name])
        if mask.ndim == 2 and len(mask) == len(splits):
            if mask.shape[1] > 1:
                print_note(f"{name} has {mask.shape[1]} splits, of which the first is used")
            mask = mask[:, 0]
        if mask.shape != splits.shape or not np.isin(mask, (0, 1)).all():
            raise InputError(f"{name} must be True or False for each of the {len(splits):,} nodes")
        mask = mask.astype(bool)
        if not mask.any():
            raise InputError(f"{name} has no node: fill it, or leave it out")
        if len(shared := np.flatnonzero(mask & ~np.isin(splits, (_UNUSED, _MASKS[name])))):
            other = SPLITS[splits[shared[0]]]
            raise InputError(
                f"node {shared[0]} is in {name} and in the {other} split, which must not overlap"
            )
        if len(unlabelled := np.flatnonzero(mask & ~labelled)):
            raise InputError(f"node {unlabelled[0]} is in {name}, but has no label")
        splits[mask] = _MASKS[name]
    if "train_mask" not in fields:
        splits[labelled & (splits == _UNUSED)] = TRAIN
    return splits
