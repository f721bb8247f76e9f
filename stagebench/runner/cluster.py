"""`--ray`: one run per task, on the workers of a Ray cluster.

The study and its data travel by value, so a worker needs stagebench but none of the user's files.
"""

import contextlib
import dataclasses
import functools
import importlib
import ipaddress
import logging
import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from stagebench.options import Options
from stagebench.runner import shipping
from stagebench.runner.blame import blame
from stagebench.runner.pickling import Pickled, pickled, unpickled
from stagebench.runner.pool.dispatch import Dispatcher
from stagebench.runner.pool.scheduler import Pool
from stagebench.runner.runs import Result, StudyJob
from stagebench.runner.worker import Advance, Execute, Finished, Worker
from stagebench.version import __version__
from stagebench_kernels.errors import InputError

RETRIES = 10  # of a run whose worker died
LOOPBACK = "127.0.0.1"
# Without TPUs, since Ray would ask a metadata address what kind they are.
PLAIN_NODE: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
_POLL_S = 0.2  # so that Ctrl-C gets through
_PATIENCE_S = 5
_STUDIES_KEPT = 32  # by a worker, since a suite's studies take turns


@contextlib.contextmanager
def dispatching(worker: Worker) -> Iterator[Execute]:
    ray = _ray()
    with blame("cannot send the study to Ray's workers"):
        packed = _as_arrays(shipping.packed(worker))
    with connected(worker.options):
        task = ray.remote(num_cpus=1, max_retries=RETRIES)(_train_on_worker)
        shipment = _Shipment(uuid.uuid4().hex, __version__, ray.put(packed))
        sent = functools.cache(lambda seed: ray.put(_as_arrays(pickled(worker.data(seed)))))
        by_seed = callable(worker.study.track.data)

        def execute(jobs: Sequence[StudyJob], advance: Advance) -> Finished:
            pending = {task.remote(shipment, job, sent(job.seed if by_seed else 0)): job for job in jobs}
            try:
                while pending:
                    for finished in ray.wait(list(pending), timeout=_POLL_S)[0]:
                        advance(1)
                        yield pending.pop(finished), _received(finished)
            finally:
                for unfinished in pending:
                    ray.cancel(unfinished, force=True)

        yield execute


def _ray() -> Any:
    """Ray is optional, and slow to import."""
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise InputError("--ray needs Ray: pip install ray") from None


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray node that is started inside the block listens on 127.0.0.1 and contacts nothing else.

    Left alone, Ray finds its own address by aiming a socket at a public name server. And even with the
    dashboard and usage statistics off it starts the dashboard's server, which asks cloud metadata addresses
    where it is. No setting prevents that, so the server is not started; tasks do not need it.
    """
    from unittest import mock

    from ray._private import node, ray_constants

    environment = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda self, **options: None),
    ):
        yield


@contextlib.contextmanager
def connected(options: Options) -> Iterator[None]:
    if options.ray is None or _ray().is_initialized():  # the caller's session is theirs to end
        yield
        return
    ray, address = _ray(), options.ray
    with contextlib.ExitStack() as stack:
        try:
            node: dict[str, Any] = {}
            if address == "local":
                node = {**PLAIN_NODE, "num_cpus": options.cores, "_node_ip_address": LOOPBACK}
            if address == "local" or (address != "auto" and _reach(address).is_loopback):
                stack.enter_context(loopback_only())
            ray.init(address, logging_level=logging.ERROR, **node)
        except Exception as error:
            raise InputError(f"cannot use the Ray cluster at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield


def _reach(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The IP that answers at `address`. Where none does, Ray itself would keep trying for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname is None or parts.port is None:
        raise ValueError("an address is local, auto or HOST:PORT")
    with socket.create_connection((parts.hostname, parts.port), timeout=_PATIENCE_S) as connection:
        return ipaddress.ip_address(connection.getpeername()[0])


def _received(finished: Any) -> Result:
    ray = _ray()
    try:
        return ray.get(finished)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        text = str(cause) if isinstance(cause, InputError) else f"{type(cause).__name__}: {cause}"
        raise InputError(f"on a Ray worker: {text}") from None
    except ray.exceptions.RayError as error:
        raise InputError(f"Ray gave up on a run; the finished ones are saved for --resume. {error}") from None


@dataclasses.dataclass(frozen=True)
class _Shipment:
    name: str
    version: str
    packed: Any = dataclasses.field(compare=False)  # a reference into Ray's object store


def _as_arrays(data: Pickled) -> Pickled:
    """Which Ray's object store takes as they are."""
    return Pickled(data.stream, [np.frombuffer(buffer, np.uint8) for buffer in data.buffers])


def _writable(data: Pickled) -> Pickled:
    return Pickled(data.stream, [buffer.copy() for buffer in data.buffers])


def _train_on_worker(shipment: _Shipment, job: StudyJob, splits: Pickled) -> Result:
    dispatcher = _unpacked(shipment)
    dispatcher.worker.data = {job.seed: unpickled(_writable(splits))}.__getitem__
    [(_, result)] = dispatcher.execute([job], lambda share: None)
    return result


@functools.lru_cache(_STUDIES_KEPT)
def _unpacked(shipment: _Shipment) -> Dispatcher:
    """With one core, it trains in this process, and needs its pool only for scripts."""
    if shipment.version != __version__:
        raise InputError(f"it has stagebench {__version__}, and the driver has {shipment.version}")
    return Dispatcher(shipping.unpacked(_writable(_ray().get(shipment.packed))), Pool(1), lambda line: None)
