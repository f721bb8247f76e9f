from collections.abc import Callable
from typing import Any

import numpy as np

operators: dict[str, tuple[str, str]]
elementwise_functions: list[str]
integer_functions: list[str]

class Plan:
    useful_threads: int
    def __init__(
        self, fields: tuple[Any, ...], foreign: Callable[[int, int], None] | None = None
    ) -> None: ...

def active_isa() -> str: ...
def supported_isas() -> list[str]: ...
def sparse_attention_forward(
    table: np.ndarray,
    q: object,
    k: object,
    v: object,
    weights: object,
    scale: float,
    seeds: object,
    dropout_p: float,
    threads: int,
    bias: object,
    out: object,
) -> None: ...
def sparse_attention_backward(
    table: np.ndarray,
    q: object,
    k: object,
    v: object,
    weights: object,
    scale: float,
    seeds: object,
    dropout_p: float,
    threads: int,
    grad_out: object,
    grad_q: object,
    grad_k: object,
    grad_v: object,
    grad_bias: object,
) -> None: ...

HAS_CUDA: bool

class StackedStep:
    def __init__(
        self,
        rule: str,
        beta1: float,
        beta2: float,
        eps: float,
        runs: int,
        steps: int,
        bounds: list[int],
        tensors: dict[str, object],
    ) -> None: ...
    def step(self, stream: int = 0, lanes: int = 1) -> None: ...

def train(
    plans: Any,
    steps: Any,
    optimizer: Any,
    losses: np.ndarray,
    seconds: np.ndarray,
    threads: int = 1,
    recorded: Any = None,
) -> int: ...
def differentiate(plan: Any, step: Any, gradients: list[np.ndarray], threads: int = 1) -> float: ...
def evaluate(plan: Any, steps: Any, results: np.ndarray, threads: int = 1) -> None: ...
def multiplies_pairs() -> bool: ...
def shuffle_rows(epochs: np.ndarray, key: int, first: int) -> None: ...
def saturate_fma(rounds: int) -> float: ...
