"""What training borrows from the whole process, and gives back: generators, threads and modes."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from stagebench.training.streams import Streams, capture
from stagebench_kernels.errors import InputError

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_PRECISIONS = (  # the widest first
    ("generic", "all"),
    *(("cuda", operation) for operation in ("all", "conv", "rnn", "matmul")),
    ("mkldnn", "matmul"),
)


def _began_as_a_fork() -> bool:
    try:
        return bool(
            int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
        )
    except OSError:
        return False


_generators = threading.RLock()  # calls from several threads take turns with the global generators
_forked = _began_as_a_fork()


def _after_fork() -> None:
    global _generators, _forked
    _generators, _forked = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_forked() -> bool:
    return _forked


def resolve_device(name: str | torch.device) -> torch.device:
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise InputError(f"unknown device {name!r}: use cpu or cuda")
    if str(name).startswith("cpu"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"the device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} {cause}; use cpu"
        )
    torch.cuda.init()
    index = str(name).partition(":")[2] or str(torch.cuda.current_device())
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: this machine has {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index))


def modes() -> dict[str, object]:
    """The settings under which PyTorch computes. All runs on this thread share them."""
    return {
        "autocast": [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        "the default dtype": torch.get_default_dtype(),
        "a mode or the default device": (
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
        ),
        "the hooks on saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(False),
        "anomaly detection": torch.is_anomaly_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "the precision of matrix products": [
            torch._C._get_fp32_precision_getter(each, "matmul") for each in ("mkldnn", "cuda")
        ],
        "the attention kernels": (torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled()),
    }


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Sets PyTorch's thread count for the block. None leaves it alone."""
    previous = torch.get_num_threads()
    if _forked:  # OpenMP's workers do not survive a fork, and it would wait for them for ever
        count = 1
    if count is None or count == previous:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns TF32 off. By default cuDNN has it and cuBLAS does not, and the engines use them differently."""
    if device.type != "cuda":
        yield
        return
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    before, of_products = {setting: read(*setting) for setting in _PRECISIONS}, "highest"
    with suppress(RuntimeError):  # PyTorch raises where its older switches and its settings are at odds
        of_products = torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for setting in _PRECISIONS:
        write(*setting, "ieee")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before["cuda", "conv"] == "tf32"
        torch.set_float32_matmul_precision(of_products)
        for setting, precision in before.items():
            write(*setting, "none")  # it follows the wider setting again, if that gives what it had
            if read(*setting) != precision:
                write(*setting, precision)


@contextmanager
def separate_recurrent_weights(device: torch.device) -> Iterator[None]:
    """cuDNN wants a recurrent layer's weights in one buffer, but a recorded update knows them by storage."""
    if device.type != "cuda":
        yield
        return
    flattens, torch._use_cudnn_rnn_flatten_weight = torch._use_cudnn_rnn_flatten_weight, lambda: False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            yield
    finally:
        torch._use_cudnn_rnn_flatten_weight = flattens


@contextmanager
def borrowed(streams: Streams, threads: int) -> Iterator[None]:
    """Inside, the runs own the process. Outside, the caller finds everything as it was."""
    with (
        _generators,
        torch_threads(threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(
            False
        ),  # or a GPU's backward pass runs out of the guard's sight
        full_precision(streams.device),
    ):
        callers = capture(streams.device)
        try:
            yield
        finally:
            streams.use(None)
            callers.restore()
