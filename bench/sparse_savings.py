"""Prints what gain-sparse attention saves in the three studies of examples/own_data, for docs/studies.md.

    python -m bench.sparse_savings IMAGES GRAPH TEXT

A time is the median CPU time of a run on one thread, set-up included. The arms take turns.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch

from stagebench import Arm, Study, train
from stagebench.runner.loading import locate
from stagebench.runner.seeding import make_data
from stagebench.training.recipe import call_with

EXAMPLES = Path(__file__).parents[1] / "examples" / "own_data"
STUDIES = ("sparse_patches", "sparse_nodes", "sparse_characters")


def costs(study: Study, arm: Arm, seed: int) -> tuple[float, float, float]:
    """MFLOP of a step, MB of its activations, and the seconds of the run."""
    data, start = make_data(study.track, seed), time.process_time()
    [run] = train(
        lambda: call_with(arm.model, {"data": data, "seed": seed}),
        data.train,
        study.track.loss,
        seeds=[seed],
        grid={"lr": study.grid["lr"][:1]},
        epochs=study.epochs,
        batch_size=study.batch_size,
        engine="native",
        threads=1,
    )
    return run.cost.flops_per_step / 1e6, run.cost.activation_bytes / 1e6, time.process_time() - start


def row(study: Study, seeds: int) -> str:
    pairs = [[costs(study, arm, seed) for arm in (study.baseline, study.idea)] for seed in range(seeds)]
    cells = [study.name]
    for figure, spelling in enumerate((",.0f", ".1f", ".2f")):
        dense, sparse = (median(pair[arm][figure] for pair in pairs) for arm in (0, 1))
        cells.append(
            f"{dense:{spelling}} → {sparse:{spelling}} ({sparse / dense - 1:+.0%})".replace("-", "−")
        )
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs=3, metavar="PATH")
    parser.add_argument("--seeds", type=int, default=5)
    flags = parser.parse_args(argv)
    print("| dense → gain-sparse | MFLOP a step | MB of activations | CPU seconds a run |\n|---|---|---|---|")
    for name, path in zip(STUDIES, flags.paths, strict=True):
        origin = locate(str(EXAMPLES / f"{name}.py"))
        with origin.importable():
            print(row(origin.load()(path), flags.seeds), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
