"""A study as it travels to the workers, of this machine's pool or of Ray."""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from stagebench.runner.pickling import Pickled, own_modules, pickled, unpickled
from stagebench.runner.worker import Worker
from stagebench.training.interface import class_dict, namespace


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


# How to read and to write each of PyTorch's global settings that a file commonly begins with.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    *(_attribute(torch.backends.cudnn, name) for name in ("benchmark", "deterministic", "allow_tf32")),
]
_LATEST = ("_", "last_type")  # where an interpreter keeps its last result and its last error


def packed(worker: Worker, shares_files: bool = False) -> Pickled:
    """The data goes separately, seed by seed. The judge and the math check stay here."""
    study = worker.study
    study = dataclasses.replace(
        study,
        track=dataclasses.replace(study.track, data=_not_sent, constant=None),
        signature=study.signature and dataclasses.replace(study.signature, judge=_not_sent),
        math_check=None,
    )
    options = dataclasses.replace(worker.options, threads=1)
    return pickled((study, options, worker.scoring, torch_settings()), shares_files)


def unpacked(data: Pickled) -> Worker:
    """The caller gives it its `data`."""
    study, options, scoring, settings = unpickled(data)
    apply_settings(settings)
    worker = Worker(study, options)
    worker.scoring = scoring  # it follows from the data of several seeds
    return worker


def torch_settings() -> dict[int, Any]:
    settings = {}
    for index, (read, _) in enumerate(_SETTINGS):
        with contextlib.suppress(RuntimeError):  # where PyTorch's older and newer switches are at odds
            settings[index] = read()
    return settings


def apply_settings(settings: dict[int, Any]) -> None:
    for index, value in settings.items():
        read, write = _SETTINGS[index]
        if read() != value:
            write(value)


def patched_name() -> str:
    """Something in a library that the user's code has replaced, as it has not in a worker; or nothing."""
    own = own_modules()
    scopes = {id(vars(module)) for module in own.values()}

    def is_users(value: Any) -> bool:
        if type(value) is types.FunctionType:
            return id(value.__globals__) in scopes
        return issubclass(type(value), type) and class_dict(value).get("__module__") in own

    for name, module in sys.modules.copy().items():
        if id(scope := namespace(module)) in scopes:
            continue
        for key, value in list(scope.items()):
            if is_users(value) and key not in _LATEST:
                return f"{name}.{key}"
            if issubclass(type(value), type) and (members := class_dict(value)).get("__module__") == name:
                for member, method in members.items():
                    if type(method) is types.FunctionType and id(method.__globals__) in scopes:
                        return f"{name}.{key}.{member}"
    return ""


def _not_sent(*arguments: Any) -> Any:
    raise RuntimeError("this part of the study stays in the command's process")
