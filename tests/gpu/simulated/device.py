"""A device that calls itself cuda, and computes on the CPU. It cannot be taken out of a process again.

It is PyTorch's spare backend, since autograd cannot go backward on fake CUDA tensors without a driver. As
on a GPU, its tensors do not mix with the CPU's. It tells of each wait for the host.
Unlike on a GPU, moving a module to it unties tied weights.
"""

import ctypes
import functools
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stagebench_kernels.modes import leaves, mapped

aten = torch.ops.aten
_DLPACK_CPU, _DLPACK_SPARE = 1, 12
_CUDA_SLOT, _SPARE_SLOT = 1, 20  # in c10's table of device guards
_METADATA = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "set_",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
)
_ALLOCATIONS = ("empty", "empty_strided")
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Capture:
    launches: list = field(default_factory=list)
    undo: list = field(default_factory=list)  # a capture computes nothing


class Runtime:
    generator = torch.Generator()
    capture: Capture | None = None
    sync_debug_mode = 0


def launch(kernel, written):
    """Calls a function on CPU tensors, which writes to these."""
    if Runtime.capture is not None:
        Runtime.capture.launches.append(kernel)
        Runtime.capture.undo += [(tensor, tensor.clone()) for tensor in written]
    return kernel()


def wait():
    if Runtime.capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if Runtime.sync_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _alias(tensor, device_type):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)
    device[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def on_host(value):
    """The same memory as a CPU tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _alias(value, _DLPACK_CPU) if isinstance(value, Tensor) and not value.is_cpu else value


def on_device(tensor):
    return _alias(tensor, _DLPACK_SPARE)


def _copy(source, target, non_blocking=False):
    if source.is_cpu or target.is_cpu:
        wait()
    into = on_host(target)
    launch(functools.partial(into.copy_, on_host(source)), [into])
    return target


def _check_devices(op, args, kwargs):
    indices = list(leaves(args[1], Tensor)) if op._opname in ("index", "_index_put_impl_") else None
    for tensor in leaves((args, kwargs), Tensor):
        if tensor.is_cpu and tensor.dim():
            if args[0].is_cpu or not any(tensor is index for index in indices or ()):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} found cuda:0 and cpu"
                )
            wait()
    if indices:
        if any(index.dtype is torch.bool for index in indices):
            wait()
    elif _WAITING.intersection(op.tags) and kwargs.get("output_size") is None:
        wait()


def _call(op, *args, **kwargs):
    if op._opname in _METADATA:
        return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
    if op._opname in _ALLOCATIONS:
        blank = op(*args, **mapped(on_host, kwargs))
        return on_device(blank.fill_(torch.nan) if blank.is_floating_point() else blank)
    if op._opname == "resize_":
        return args[0] if list(args[0].shape) == args[1] else args[0].set_(args[0].new_empty(args[1]))
    _check_devices(op, args, kwargs)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    outs = [given[each.name] for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if not torch._C._should_allow_numbers_as_tensors(op._opname):  # though C++ has passed them as tensors
        args = tuple(
            torch.tensor(value)
            if each.type == torch.TensorType.get() and isinstance(value, int | float)
            else value
            for each, value in zip(op._schema.arguments, args, strict=False)
        )
    args, kwargs = mapped(on_host, (args, kwargs))
    # An empty `out` is there to be resized.
    unsized = {
        name: x
        for name, x in given.items()
        if name in kwargs and any(x is out for out in outs) and not x.numel()
    }
    kwargs |= {name: torch.empty(0, dtype=out.dtype) for name, out in unsized.items()}
    written = [on_host(each) for each in leaves(outs, Tensor)]
    if op._opname == "native_batch_norm":  # its schema does not say so
        written += leaves(args[3:5], Tensor)
    first = []

    def kernel():
        results = _with_own_generator(op, args, kwargs)
        if not first:
            first.append(results)
        elif not outs:
            for target, result in zip(leaves(first[0], Tensor), leaves(results, Tensor), strict=True):
                target.copy_(result)

    launch(kernel, written)
    for name, out in unsized.items():
        out.set_(on_device(kwargs[name]))
    if outs and op._schema.returns:
        return outs[0] if len(op._schema.returns) == 1 else tuple(outs)
    return tree_map_only(Tensor, on_device, first[0])


def _with_own_generator(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(Runtime.generator.get_state())
        results = op(*args, **kwargs)
        Runtime.generator.set_state(torch.get_rng_state())
    return results


def _through_the_cpu(op, *args):
    """For what a GPU has cuDNN for."""
    results = op(*tree_map_only(Tensor, Tensor.cpu, args))
    return tree_map_only(Tensor, Tensor.cuda, results)


def _clone_storage(storage, real=torch.UntypedStorage.clone):
    if storage.device.type == "cpu":
        return real(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _operators():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")
    yield from (aten.convolution.default, aten.convolution_backward.default)


def install():
    """Returns what must stay alive."""
    backends = torch.utils.backend_registration
    hooks, guard = backends._DummyPrivateUse1Hook(), backends._DummyDeviceGuard()
    torch.utils.rename_privateuse1_backend("CUDA")  # its devices give their type in lower case
    torch._C._acc.register_python_privateuseone_hook(hooks)
    torch._C._acc.register_python_privateuseone_device_guard(guard)
    # The name "cuda" still parses as the real type, so that needs a guard and a way to allocate.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_SPARE_SLOT + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA_SLOT] = guards[_SPARE_SLOT]
    library = torch.library.Library("aten", "IMPL")
    for op in _operators():
        for key in ("PrivateUse1", "CUDA")[: 1 + (op._opname in _ALLOCATIONS)]:
            library.impl(op, functools.partial(_call, op), key)
    library.impl(aten._copy_from.default, _copy, "PrivateUse1")
    for op in (aten.gru.input, aten.lstm.input, aten.gru_cell.default, aten.lstm_cell.default):
        library.impl(op, functools.partial(_through_the_cpu, op), "AutogradPrivateUse1")
    torch.UntypedStorage.clone = _clone_storage  # this backend has no allocator
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    torch.autograd.set_multithreading_enabled(False)
    return library, hooks, guard
