"""The fast engines that a job may use."""

from collections.abc import Callable

from stagebench.training.engines.native.engine import Native
from stagebench.training.engines.protocol import Engine
from stagebench.training.engines.vmap.engine import Vmap
from stagebench.training.scheduler import Scheduler


def fast_engines(
    engine: str, scheduler: Scheduler, runs: int | None, announce: Callable[[str], None]
) -> list[Engine]:
    """The fastest first. `runs` is the size of the job, if it is known."""
    if engine == "compiled" and scheduler.streams.device.type == "cpu":
        return [Native(scheduler), Vmap(scheduler, announce, must_pay=True, runs=runs)]
    return (
        [] if engine == "eager" else [Native(scheduler) if engine == "native" else Vmap(scheduler, announce)]
    )
