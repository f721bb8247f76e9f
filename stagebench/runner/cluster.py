"""`--ray`: the same trainer, one run per task, on the workers of a Ray cluster.

The study and its data travel by value, so a worker needs stagebench but none of the user's files.
"""

import contextlib
import dataclasses
import functools
import ipaddress
import logging
import os
import socket
import sys
import uuid
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from stagebench import __version__
from stagebench.runner.inputs import InputFile, Inputs, user_modules
from stagebench.runner.jobs import Result, StudyJob
from stagebench.runner.ledger import Execute
from stagebench.runner.mistakes import blame
from stagebench.runner.options import Options
from stagebench.runner.trainer import Advance, StudyTrainer
from stagebench.tracks.track import Splits
from stagebench_kernels.errors import InputError
from stagebench_kernels.resources import usable_cores

try:
    import ray
    from ray import cloudpickle
except ImportError:
    raise InputError("--ray needs Ray: pip install ray") from None

RETRIES = 10  # of a run whose worker died
LOOPBACK = "127.0.0.1"
# Without TPUs, since Ray would ask a metadata address what kind they are.
PLAIN_NODE: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
_POLL_S = 0.2  # so that Ctrl-C gets through
_PATIENCE_S = 5


@contextlib.contextmanager
def on_cluster(trainer: StudyTrainer, inputs: Inputs) -> Iterator[Execute]:
    with blame("cannot send the study to Ray's workers"):
        packed = _packed(trainer)
    with connected(trainer.options):
        yield _Dispatcher(trainer, inputs, ray.put(packed)).execute


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray node that is started inside the block listens on 127.0.0.1 and contacts nothing else.

    Left alone, Ray finds its own address by aiming a socket at a public name server. And even with the
    dashboard and usage statistics off it starts the dashboard's server, which asks cloud metadata addresses
    where it is. No setting prevents that, so the server is not started; tasks do not need it.
    """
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
    if ray.is_initialized():  # the caller's session, which is theirs to end
        yield
        return
    address, cpus = str(options.ray), options.threads or usable_cores()
    with contextlib.ExitStack() as stack:
        try:
            node: dict[str, Any] = {}
            if address == "local":
                node = {**PLAIN_NODE, "num_cpus": cpus, "_node_ip_address": LOOPBACK}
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


def _packed(trainer: StudyTrainer) -> bytes:
    study = trainer.study
    # The data goes separately, seed by seed. The judge and the math check run here.
    study = dataclasses.replace(
        study,
        track=dataclasses.replace(study.track, data=_not_sent, constant=None),
        signature=study.signature and dataclasses.replace(study.signature, judge=_not_sent),
        math_check=None,
    )
    options = dataclasses.replace(
        trainer.options, threads=1, out=None, resume=False, trust_saved=False, ray=None
    )
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = {sys.modules[name] for name in user_modules() if sys.modules[name].__name__ not in registered}
    with contextlib.ExitStack() as stack:
        for module in modules:
            with contextlib.suppress(ValueError):  # known under another name than its own
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps((study, options))


def _not_sent(*arguments: Any) -> Any:
    raise RuntimeError("this part of the study stays on the driver")


class _Dispatcher:
    def __init__(self, trainer: StudyTrainer, inputs: Inputs, packed: Any) -> None:
        self._task = ray.remote(num_cpus=1, max_retries=RETRIES)(_train_on_worker)
        self._shipment = _Shipment(uuid.uuid4().hex, __version__, packed)
        self._trainer = trainer
        self._inputs = inputs
        self._sent: dict[int | None, Any] = {}

    def execute(
        self, jobs: Sequence[StudyJob], advance: Advance
    ) -> Generator[tuple[StudyJob, Result], None, None]:
        pending = {self._task.remote(self._shipment, job, self._data(job.seed)): job for job in jobs}
        try:
            while pending:
                for finished in ray.wait(list(pending), timeout=_POLL_S)[0]:
                    advance(1)
                    result, files = _received(finished)
                    for file in files:  # by this machine's copy, which is what a resumption can check
                        self._inputs.add(
                            file.path if file.is_code else file.searched or file.path, file.is_code
                        )
                    yield pending.pop(finished), result
        finally:
            for unfinished in pending:
                ray.cancel(unfinished, force=True)

    def _data(self, seed: int) -> Any:
        key = seed if callable(self._trainer.study.track.data) else None
        if key not in self._sent:
            self._sent[key] = ray.put(self._trainer.data(seed))
        return self._sent[key]


def _received(finished: Any) -> tuple[Result, list[InputFile]]:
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


def _train_on_worker(shipment: _Shipment, job: StudyJob, splits: Splits) -> tuple[Result, list[InputFile]]:
    """Also returns the files that the worker has used for the first time."""
    trainer, inputs = _unpacked(shipment)
    trainer.data = {job.seed: splits}.__getitem__
    with inputs.watching():
        [(_, result)] = trainer.execute([job], lambda share: None)
    return result, list(filter(None, inputs.take_news().values()))


@functools.lru_cache(1)
def _unpacked(shipment: _Shipment) -> tuple[StudyTrainer, Inputs]:
    if shipment.version != __version__:
        raise InputError(f"it has stagebench {__version__}, and the driver has {shipment.version}")
    study, options = cloudpickle.loads(ray.get(shipment.packed))
    return StudyTrainer(study, options, _not_sent), Inputs(Path())
