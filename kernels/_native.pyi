import numpy as np

def active_isa() -> str: ...
def supported_isas() -> list[str]: ...
def sparse_attention_forward(
    table: np.ndarray,
    q: object,
    k: object,
    v: object,
    weights: object,
    scale: float,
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
    threads: int,
    grad_out: object,
    grad_q: object,
    grad_k: object,
    grad_v: object,
    grad_bias: object,
) -> None: ...
