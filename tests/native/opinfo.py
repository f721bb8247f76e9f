"""Holds the native and vmap engines against PyTorch on the samples of its own OpInfo suite.

    python -m tests.native.opinfo                   every sample, on every instruction set
    python -m tests.native.opinfo pad 'index_*'     those operators, with each refusal's cause
    python -m tests.native.opinfo 'fft.*'           a namespace that is otherwise left out

An operator is a name in `op_db` that supports autograd in float32 on the CPU, outside fft, linalg, special,
masked and sparse. It is wholly native if the engine takes every sample of every variant, and its results,
gradients and writes to arguments are PyTorch's. A sample's tensors that require a gradient are parameters,
and the others are buffers. Random results are compared by their means and spreads.

Its numbers are mostly drawn at random, so `--trials` also puts each sample through harder ones: see TRIALS.

Importing the suite changes PyTorch's global settings, so the tests run this in a process of its own.
"""

import argparse
import gc
import os
import random
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from copy import copy, deepcopy
from fnmatch import fnmatch
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations as suite
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from stagebench_kernels import _native
from stagebench_kernels.compiler.cpu.binding import as_column, differentiate
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.stacked.batching.draws import Draws
from stagebench_kernels.stacked.batching.rules import StackingMode
from tests.native.harness import ROUNDING, bound

LEFT_OUT = ("fft.", "linalg.", "special.", "masked.", "sparse.")
DRAWS = 200
DATA = (torch.zeros(1, 1),)

suite.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # a step may not seed the generator


class Refused(Exception):
    pass


class Case(nn.Module):
    """One sample. Each result is weighed by a parameter, whose gradient is then that result."""

    def __init__(self, function, arguments):
        super().__init__()
        self.function, (leaves, layout) = function, tree_flatten(arguments)
        self.arrange = lambda leaves: tree_unflatten(leaves, layout)
        self.leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                tensor = leaf.detach().clone(memory_format=torch.contiguous_format)
                tensor = nn.Parameter(tensor) if leaf.requires_grad else nn.Buffer(tensor)
                setattr(self, f"argument_{place}", tensor)
        self.wrong_kinds = None
        shapes = [shape for shape, _ in self.settled().kinds]
        self.result = nn.ParameterList(
            torch.arange(1.0, each.numel() + 1).cos().reshape(each) for each in shapes
        )

    def settled(self):
        """Notes the shapes and types of PyTorch's results."""
        self.kinds = [(each.shape, each.dtype) for each in self.fresh().results()]
        return self

    def fresh(self):
        """A copy with buffers of its own."""
        other = copy(self)
        other._buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        return other

    def results(self):
        args, kwargs = self.arrange([getattr(self, f"argument_{n}", x) for n, x in enumerate(self.leaves)])
        found = [each for each in tree_leaves(self.function(*args, **kwargs)) if isinstance(each, Tensor)]
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in found]

    def forward(self, *_):
        results = self.results()
        if (kinds := [(each.shape, each.dtype) for each in results]) != self.kinds:
            self.wrong_kinds = f"results of {kinds}, not {self.kinds}"
            return sum(weight.sum() for weight in self.result)
        return sum((weight * each).sum() for weight, each in zip(self.result, results, strict=True))

    def outcome(self, gradients, buffers=None):
        assert not self.wrong_kinds, self.wrong_kinds
        names = [name for name, _ in self.named_parameters()]
        written = dict(self.named_buffers()) if buffers is None else buffers
        return dict(zip(names, gradients, strict=True)) | {name: x.clone() for name, x in written.items()}


def on_pytorch(case, seed=0):
    case = case.fresh()
    torch.default_generator.manual_seed(seed)
    return case.outcome(torch.autograd.grad(case(), list(case.parameters()), allow_unused=True))


def on_native(case, isas, keys):
    """For each instruction set, the outcome under each key of the random generator."""
    for isa in isas:
        os.environ["STAGEBENCH_ISA"] = isa
        run = case.fresh()
        try:
            binding = bound(run, Case.forward, DATA)
        except (Unsupported, NotImplementedError) as error:
            raise Refused(getattr(error, "reason", error)) from error
        batch = list(map(as_column, DATA)), np.arange(1), 0.0
        yield [run.outcome(differentiate(binding, *batch, key, 0)[1]) for key in range(keys)]


def on_vmap(case):
    """The sample is the second of two runs. The first has other numbers, which must not leak into it."""
    case = case.fresh()
    trained = {
        n: torch.stack([x.detach() * 0.9, x.detach()]).requires_grad_() for n, x in case.named_parameters()
    }
    buffers = {name: torch.stack([x, x]) for name, x in case.named_buffers()}
    draws = Draws([torch.Generator().manual_seed(seed).get_state() for seed in (1, 0)], torch.device("cpu"))

    def one_run(tensors, run):
        draws.run = run
        with StackingMode(draws):
            return torch.func.functional_call(case, tensors, ())

    try:
        losses = torch.func.vmap(one_run, randomness="error")(trained | buffers, torch.arange(2))
        gradients = torch.autograd.grad(losses.sum(), list(trained.values()), allow_unused=True)
    except Exception as error:
        raise Refused("cannot be batched") from error
    return case.outcome(
        [None if g is None else g[1] for g in gradients], {n: x[1] for n, x in buffers.items()}
    )


def in_double(case):
    """By name, the result in double precision, and PyTorch's largest distance from it in single.

    Where terms cancel, one sample's distance may be small by luck, so its nearest neighbours count too.
    """
    neighbours = [deepcopy(case) for _ in range(8)]
    for number, neighbour in enumerate(neighbours):
        for parameter in neighbour.parameters():
            parameter.data *= 1 + number * 2**-22
    pairs = [(on_pytorch(each), on_pytorch(deepcopy(each).double().settled())) for each in neighbours]

    def distance(name):
        gaps = torch.stack([single[name].double() - double[name].double() for single, double in pairs])
        return gaps.nan_to_num(0, 0, 0).abs().max().item() if gaps.numel() else 0.0

    return {name: (exact, distance(name)) for name, exact in pairs[0][1].items() if exact is not None}


def assert_same(ours, wanted, exactly, lenient):
    """It is also enough to be about as near to double precision as PyTorch is: see `in_double`."""
    for name, expected in wanted.items():
        got = ours[name]
        if got is None or expected is None:
            assert got is expected, f"{name}: only one side has a gradient"
            continue
        if lenient and not name.startswith("result"):
            got = got.where(expected.isfinite(), expected)
        if not close(got, expected).all():
            exact, rounding = exactly().get(name, (expected, 0.0))
            right = close(got, expected) | close(got, exact, 2 * rounding)
            assert right.all(), f"{name}: {got[~right][:4].tolist()}, not {expected[~right][:4].tolist()}"


def close(got, expected, slack=0.0):
    if not expected.is_floating_point():
        return got == expected
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return got.isclose(
        expected.to(got.dtype), ROUNDING, ROUNDING * largest / 4 + 1e-6 + slack, equal_nan=True
    )


def assert_same_distribution(ours, wanted):
    for name, first in wanted[0].items():
        assert (first is None) == (ours[0][name] is None), f"{name}: only one side has a gradient"
        if first is not None and first.numel():
            a, b = (torch.stack([each[name] for each in side]).double() for side in (ours, wanted))
            error = ((a.var(0) + b.var(0)) / DRAWS).sqrt()
            assert ((a.mean(0) - b.mean(0)).abs() <= 6 * error + 1e-4).all(), f"{name}: another mean"
            spreads = sorted(side.var(0).mean().item() for side in (a, b))
            assert spreads[1] <= 2 * spreads[0] + 0.02, f"{name}: another spread"


def check(case, isas, trial):
    """Yields (engine, "wrong" or why it refuses, the error)."""

    @cache
    def exactly():
        try:
            return in_double(case)
        except RuntimeError:
            return {}

    @cache
    def drawn():
        return [on_pytorch(case, seed) for seed in range(DRAWS)]

    def native():
        for outcomes in on_native(case, isas, DRAWS if is_random else 1):
            if is_random:
                assert_same_distribution(outcomes, drawn())
            else:
                assert_same(outcomes[0], wanted, exactly, lenient)

    wanted = on_pytorch(case)
    is_random = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    if is_random and trial != "given":
        return
    lenient = trial in ("infinite", "large", "twice")
    engines = {"native": native, "vmap": lambda: assert_same(on_vmap(case), wanted, exactly, lenient)}
    for engine, run in engines.items():
        try:
            run()
        except Exception as error:
            yield engine, str(error).split("`: ")[-1] if isinstance(error, Refused) else "wrong", error


def samples_of(variant, most):
    torch.default_generator.manual_seed(0), random.seed(0), np.random.seed(0)
    # The same samples as from `sample_inputs`, which spends most of its time inspecting the stack.
    samples = list(enumerate(variant.sample_inputs_func(variant, "cpu", torch.float32, True)))
    return random.Random(variant.name).sample(samples, most) if len(samples) > (most or np.inf) else samples


def among(*choices):
    return lambda x: torch.tensor(choices)[torch.randint(len(choices), x.shape)]


def with_some(*choices):
    return lambda x: x.where(torch.rand(x.shape) > min(0.5, 3 / (x.numel() + 1)), among(*choices)(x))


# What becomes of each tensor that takes a gradient.
TRIALS = {
    "given": lambda x: x,
    "ties": among(-1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 3.0),
    "infinite": with_some(torch.inf, -torch.inf, torch.nan),
    "large": lambda x: x * 30,
    "integers": lambda x: (x * 2).long(),
    "bytes": lambda x: (x * 30).long().byte(),
    "flags": lambda x: x > 0,
    "twice": lambda x: x,  # the results are gradients, so that second derivatives are compared
    "overwritten": lambda x: x,  # the first argument then changes in place, which only its views show
}


def case_of(variant, sample, trial):
    def changed(x):
        if not (x.requires_grad and x.dtype == torch.float32):
            return x
        x = TRIALS[trial](x.detach())
        return x.requires_grad_(x.is_floating_point())

    def gradients(*args, **kwargs):
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.requires_grad]
        results = [x for x in tree_leaves(variant.op(*args, **kwargs)) if x.requires_grad]
        return torch.autograd.grad(sum(x.sin().sum() for x in results), inputs, create_graph=True)

    def overwritten(*args, **kwargs):
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        first = tree_map_only(Tensor, Tensor.clone, args[0])
        results = variant.op(first, *args[1:], **kwargs)
        tree_map_only(Tensor, lambda x: x.add_(1), first)
        return results

    torch.default_generator.manual_seed(0)
    arguments = tree_map_only(Tensor, changed, ((sample.input, *sample.args), sample.kwargs))
    return Case({"twice": gradients, "overwritten": overwritten}.get(trial, variant.op), arguments)


def findings(variant, most, isas, trials):
    for (number, sample), trial in product(samples_of(variant, most), trials):
        label = f"{variant.full_name}[{number}], {trial}: {sample.summary()[11:200]}"
        try:
            found = list(check(case_of(variant, sample, trial), isas, trial))
        except Exception as error:
            found = [(engine, "PyTorch cannot train on it", error) for engine in ("native", "vmap")]
        yield from ((label, *each) for each in found if trial == "given" or each[1] == "wrong")


def operators(patterns):
    found = defaultdict(list)
    for each in suite.op_db:
        name = each.name.removeprefix("nn.functional.")
        wanted = any(fnmatch(name, x) for x in patterns) if patterns else not name.startswith(LEFT_OUT)
        differentiable = each.supports_autograd and each.supports_dtype(torch.float32, "cpu")
        if wanted and differentiable:
            found[each.name].append(each)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="patterns for operators, without nn.functional")
    parser.add_argument("--samples", type=int, help="a seeded choice of so many from each variant")
    parser.add_argument("--one-isa", action="store_true", help="only the active instruction set")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=["given"])
    options = parser.parse_args()
    gc.freeze()  # or each collection walks the whole suite
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    isas = [_native.active_isa()] if options.one_isa else _native.supported_isas()
    chosen, refusals, counts = operators(options.names), defaultdict(Counter), Counter()
    if not chosen:
        parser.error("no operator has such a name")
    for name, variants in chosen.items():
        faults = set()
        for variant in variants:
            for label, engine, verdict, error in findings(variant, options.samples, isas, options.trials):
                faults.add(engine)
                counts[verdict] += 1
                if verdict == "wrong":
                    print(f"WRONG on {engine}: {label}\n    {error!r}", flush=True)
                elif engine == "native":
                    refusals[verdict][name] += 1
                    if options.names and sum(each[name] for each in refusals.values()) <= 3:
                        print(f"refused: {label}\n    {_origin(error)}")
        counts.update({"native", "vmap"} - faults)
    for reason, names in sorted(refusals.items()):
        listed = (f"{name.removeprefix('nn.functional.')} ({n})" for name, n in names.items())
        print(f"{reason}: {', '.join(listed)}")
    print(
        f"{counts['native']} of {len(chosen)} operators are wholly native, and {counts['vmap']} run on vmap"
    )
    print(f"{counts['wrong']} samples are wrong")
    gc.unfreeze()
    return bool(counts["wrong"])


def _origin(error):
    while error.__cause__:
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r:.200} at {os.path.basename(frame.filename)}:{frame.lineno}"


if __name__ == "__main__":
    sys.exit(main())
