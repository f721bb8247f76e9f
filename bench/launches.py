"""Prints, as JSON, the launches in the captured step of stacks of two sizes.

    python -m tests.gpu.simulated bench.launches

A launch is a call of an operator that computes, or of one of our kernels. On a GPU, some operators take two.
"""

import json
from functools import partial
from unittest import mock

import torch
from torch import nn

from bench.models import REFERENCE, Recurrent, Workload
from stagebench import train
from stagebench.models import TransformerTiny

RUNS = (2, 5)


def encoder_with_dropout() -> nn.Module:
    model = TransformerTiny(layers=0)
    model.layers.extend(nn.TransformerEncoderLayer(64, 2, 128, 0.1, batch_first=True) for _ in range(2))
    return model


MODELS = {
    "MLP": REFERENCE["MLP"],
    "GRU": REFERENCE["GRU"],
    "LSTM": Workload(partial(Recurrent, nn.LSTM, 64, 1), (16, 3), 2, 0),
    "encoder with dropout": Workload(encoder_with_dropout, (32, 1), 1, 0),
}


def launches(workload: Workload, runs: int) -> int:
    graph, data = torch.cuda.CUDAGraph, tuple(column[:2] for column in workload.data(1))
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        train(
            workload.make_model,
            data,
            workload.loss,
            seeds=range(runs),
            epochs=7,
            engine="vmap",
            device="cuda",
        )
    assert replay.call_count == 2, "the replay did not pass its check"
    return len(replay.call_args.args[0].launches)


if __name__ == "__main__":
    print(
        json.dumps({name: [launches(workload, runs) for runs in RUNS] for name, workload in MODELS.items()})
    )
