"""Trains published recipes on the native engine and in a plain loop, and prints the table of docs/studies.md.

    python -m bench.published FOLDER [--row NAME] [--quick]

FOLDER holds cora.npz and shakespeare.txt. A time is the CPU time of a run on one thread, set-up included.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import nn

from bench.published_recipes import RECIPES, Published
from stagebench import train

QUICK_STEPS = 4


def on_native(recipe: Published, seeds: Sequence[int], threads: int = 1) -> list[nn.Module]:
    runs = train(
        recipe.make_model,
        recipe.data,
        recipe.loss,
        seeds=seeds,
        grid={key: [value] for key, value in (recipe.settings | {"clip": recipe.clip}).items()},
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        shuffle=False,
        engine="native",
        threads=threads,
        optimizer=recipe.optimizer.__name__.lower(),
        groups=lambda model: [{"params": params, "wd": decay} for params, decay in recipe.decays(model)],
        schedule=recipe.schedule and (lambda step, steps: recipe.schedule(step)),
    )
    return [run.model for run in runs]


def in_plain_loop(recipe: Published, seed: int) -> nn.Module:
    batches = list(zip(*(column.split(recipe.batch_size) for column in recipe.data(seed)), strict=True))
    torch.manual_seed(seed)
    model = recipe.make_model()
    groups = [{"params": params, "weight_decay": decay} for params, decay in recipe.decays(model)]
    optimizer = recipe.optimizer(groups, **recipe.settings, fused=True)
    for step, batch in enumerate(recipe.epochs * batches):
        for group in optimizer.param_groups if recipe.schedule else ():
            group["lr"] = recipe.settings["lr"] * recipe.schedule(step)
        optimizer.zero_grad()
        recipe.loss(model, *batch).backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()
    return model.eval()


def shortened(recipe: Published, steps: int) -> Published:
    def data(seed: int) -> tuple[torch.Tensor, ...]:
        return tuple(column[: steps * recipe.batch_size] for column in recipe.data(seed))

    return replace(recipe, data=data, epochs=steps // (len(data(0)[0]) // recipe.batch_size), seeds=1)


def warm_up() -> None:
    """Both sides import modules on their first call, which takes seconds and is no part of a run."""
    train(lambda: nn.Linear(1, 1), (torch.ones(1, 1),), lambda model, x: model(x).sum(), epochs=1)
    torch.optim.Adam(nn.Linear(1, 1).parameters()).step()


def timed(call: Callable[[], object]) -> tuple[object, float]:
    start = time.process_time()
    return call(), time.process_time() - start


def row(recipe: Published) -> str:
    models, native_s = timed(lambda: on_native(recipe, [0]))
    plain, plain_s = timed(lambda: in_plain_loop(recipe, 0))
    models += on_native(recipe, range(1, recipe.seeds)) if recipe.seeds > 1 else []
    with torch.no_grad():
        plain_score, *scores = (float(recipe.score(model)) for model in (plain, *models))
    native, plain, mean = (
        format(value, recipe.spelling) for value in (scores[0], plain_score, fmean(scores))
    )
    spread = f"{mean} ± {stdev(scores):{recipe.spelling}} ({len(scores)})" if len(scores) > 1 else ""
    cells = (recipe.title, recipe.figure, spread, native, plain, f"{native_s:.2f} s", f"{plain_s:.2f} s")
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--row", choices=RECIPES, action="append", help="default: all")
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK_STEPS} steps of one seed")
    flags = parser.parse_args(argv)
    recipes = [RECIPES[name](flags.folder) for name in flags.row or RECIPES]
    warm_up()
    print("| recipe | published | native, mean ± sd (seeds) | native, seed 0 | plain loop, seed 0 ", end="")
    print("| native's time | plain loop's time |\n" + "|---" * 7 + "|")
    for recipe in recipes:
        print(row(shortened(recipe, QUICK_STEPS) if flags.quick else recipe), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
