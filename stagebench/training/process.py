"""What training borrows from the whole process, and gives back: generators, threads and modes."""

import ctypes
import operator
import os
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from stagebench_kernels.errors import InputError

_MT19937_BYTES = 4 * (624 + 1)  # its words and its position
_latest: list[Any] = [None, None]  # those bytes, and NumPy's state that went with them
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_functions_in = operator.itemgetter(*[name for name in vars(torch.nn.functional) if name[0] != "_"])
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
        # The stock layers call these, and the guard does not follow what a library reads.
        "a function of torch.nn.functional": _functions_in(vars(torch.nn.functional)),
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


class GlobalState(NamedTuple):
    python: Any
    numpy: Any
    tensors: tuple[tuple[torch.Generator, torch.Tensor], ...]

    def restore(self, only_tensors: bool = False) -> None:
        if not only_tensors:
            random.setstate(self.python)
            np.random.set_state(self.numpy)
            _latest[:] = _numpy_words(), self.numpy
        for generator, state in self.tensors:
            generator.set_state(state)

    def moved_on(self) -> bool:
        """Whether anything has been drawn since."""
        drew = any(not torch.equal(generator.get_state(), state) for generator, state in self.tensors)
        return drew or bool(self.drawn_in_python())

    def drawn_in_python(self) -> str:
        """Names the generator, other than PyTorch's, that has moved on."""
        if random.getstate() != self.python:
            return "Python's `random`"
        return "" if numpy_state() == self.numpy else "`numpy.random`"


def torch_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type == "cuda":
        return torch.default_generator, torch.cuda.default_generators[device.index]
    return (torch.default_generator,)


def capture(device: torch.device) -> GlobalState:
    tensors = tuple((generator, generator.get_state()) for generator in torch_generators(device))
    return GlobalState(random.getstate(), numpy_state(), tensors)


def numpy_state() -> dict[str, Any]:
    """NumPy is slow to give it, and most runs never draw, so the latest is kept."""
    words, (known, state) = _numpy_words(), _latest
    if words is None or words != known or state["has_gauss"]:  # a spare normal is drawn without a new word
        state = np.random.get_state(legacy=False)
        if "key" in state["state"]:  # NumPy reads a list back twenty times as fast as an array
            state["state"]["key"] = state["state"]["key"].tolist()
        _latest[:] = words, state
    return state


def _numpy_words() -> bytes | None:
    generator = np.random.mtrand.get_bit_generator()
    is_default = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES) if is_default else None


def is_reseeded(seed: int) -> bool:
    """Whether PyTorch's generator has been given another seed, or has this one and has not drawn since."""
    fresh = torch.Generator().manual_seed(seed)
    return torch.initial_seed() != seed or torch.equal(torch.get_rng_state(), fresh.get_state())


def seed_all(seed: int, device: torch.device) -> None:
    """torch.manual_seed, which is slow because it visits every kind of device, and its two counterparts."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in torch_generators(device):
        generator.manual_seed(seed)


@dataclass(eq=False)
class Stream:
    """The state of the global generators as one run sees them."""

    parked: GlobalState | None = None  # up to date only while another stream is in use


class Streams:
    """Swaps streams in and out of the global generators, only when their user changes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.current: Stream | None = None

    def use(self, stream: Stream | None) -> None:
        if stream is self.current:
            return
        if self.current is not None:
            self.current.parked = capture(self.device)
        if stream is not None and stream.parked is not None:
            stream.parked.restore()
        self.current = stream

    def copy(self, stream: Stream) -> Stream:
        return Stream(capture(self.device) if stream is self.current else stream.parked)

    @contextmanager
    def using(self, stream: Stream | None) -> Iterator[None]:
        previous = self.current
        self.use(stream)
        try:
            yield
        finally:
            self.use(previous)


@contextmanager
def borrowed(streams: Streams, threads: int) -> Iterator[None]:
    """Inside, the runs own the process. Outside, the caller finds everything as it was."""
    with (
        _generators,
        torch_threads(threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        # Autograd's own thread would run a GPU's backward pass out of the guard's sight.
        torch.autograd.set_multithreading_enabled(False),
        full_precision(streams.device),
    ):
        callers = capture(streams.device)
        try:
            yield
        finally:
            streams.use(None)
            callers.restore()
