"""All that the runner takes from this package. tests/test_imports.py keeps it to this module."""

# ruff: noqa: F401

from collections.abc import Iterator
from contextlib import contextmanager

from stagebench.training.admission import Findings
from stagebench.training.broadcasts import MetricWatcher
from stagebench.training.explosions import exploded
from stagebench.training.guard.access import attributes_of, bases_of, class_dict, namespace
from stagebench.training.guard.code import nested_code
from stagebench.training.handle import Handle, Run, natively
from stagebench.training.jobs import run_jobs
from stagebench.training.mistakes import describe_error
from stagebench.training.process import borrowed, resolve_device, torch_threads
from stagebench.training.recipe import Job, Recipe, call_with, expand_grid, keyword_names, parameters_of
from stagebench.training.rehearsal import Rehearsal, rehearse
from stagebench.training.state import derive_key
from stagebench.training.streams import Streams, seed_all


@contextmanager
def seeded(seed: int, purpose: str, device: str = "cpu", observing: bool = False) -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python for the block, and restores them after it.

    Each purpose has its own stream, so that the order of calls changes no result. The block has gradients
    enabled and one thread, since PyTorch's rounding varies with their number. While `observing`, the
    generators are nobody's, and need not be restored.
    """
    streams = Streams(resolve_device(device))
    with torch_threads(1) if observing else borrowed(streams, threads=1):
        seed_all(derive_key(seed, purpose), streams.device)
        yield
