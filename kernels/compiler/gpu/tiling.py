"""Divides each instruction into tiles, and writes the code that computes tile number `tile`.

Tiles do not depend on the number of runs or on the GPU, so a run's sums are split in the same places always.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...precision import Precision
from ..ir.graph import FLOAT, Graph, Instruction
from ..ir.strides import View
from ..ops.products import ROUNDABLE
from .chains import chain_code, literal, pointer

_ELEMENTS = 1024  # of an elementwise tile
_ROW_ELEMENTS = 2048  # of a tile of whole rows
_LONGEST_ROW = 8192
_PRODUCT = 64, 64, 32  # the most rows, columns and depth of a product's tile; timed on an H100
_FEW_ENTRIES = 8
_LARGEST_TABLE = 1024  # rows, beyond which a product with a one-hot matrix is slower than atomics


class Tiled(NamedTuple):
    instruction: Instruction
    tiles: int
    code: list[str]  # in which a buffer is `b` and its number
    multiplies: bool = False
    fills: frozenset[int] = frozenset()  # the buffers that it writes whole


def tiled(graph: Graph, instruction: Instruction, precision: Precision) -> Tiled:
    """Raises NotImplementedError."""
    whole = [view.buffer for view in instruction.writes if view.size == graph.buffers[view.buffer].size]
    return _tiled(graph, instruction, precision)._replace(fills=frozenset(whole))


def _tiled(graph: Graph, instruction: Instruction, precision: Precision) -> Tiled:
    op, result = instruction.op, instruction.writes[0]
    if op in ("elementwise", "integer"):
        size = _fitted(result.size, _ELEMENTS)
        return Tiled(instruction, _count(result.size, size), chain_code(graph, instruction, size))
    if op == "gemm":
        return _product(instruction, precision)
    if op == "gather":
        size, (_, rows, data) = _fitted(result.size, _ELEMENTS), instruction.reads
        operands = ", ".join(map(pointer, instruction.views))
        code = f"tiles.gather(tile, {operands}, {rows.size}, {data.size}, {result.size}, {size})"
        return Tiled(instruction, _count(result.size, size), [code])
    if op not in _TILINGS or graph.buffers[result.buffer].dtype != FLOAT:
        raise NotImplementedError(f"the operator `{op}`")
    return _TILINGS[op](instruction)


def rows_per_tile(rows: int, columns: int) -> int:
    return _fitted(rows, max(_ROW_ELEMENTS // _fitted(columns, _LONGEST_ROW), 1))


def _fitted(length: int, most: int, least: int = 1) -> int:
    """The power of two that covers the length, within these bounds."""
    return max(min(1 << (length - 1).bit_length(), most), least)


def _count(length: int, block: int) -> int:
    return -(-length // block)


def _call(function: str, operands: Sequence[Any], *constants: Any) -> list[str]:
    written = [f"({pointer(x)}, {', '.join(map(str, x.strides))})" if x else "None" for x in operands]
    return [f"tiles.{function}(tile, {', '.join([*written, *map(literal, constants)])})"]


def _operands(instruction: Instruction) -> tuple[Any, ...]:
    return *instruction.inputs, *instruction.outputs


def _blocks(outer: int, m: int, n: int, k: int) -> tuple[int, list[int]]:
    """A product's number of tiles, and their sizes. `tl.dot` takes no side below 16."""
    sizes = [_fitted(length, most, 16) for length, most in zip((m, n, k), _PRODUCT, strict=True)]
    tiles = outer * _count(m, sizes[0]) * _count(n, sizes[1])
    if tiles == 1:  # no other tile hides the wait for its loads, so it makes fewer
        sizes[2] = _fitted(k, 2 * _PRODUCT[2], 16)
    return tiles, sizes


def _product(instruction: Instruction, precision: Precision) -> Tiled:
    (outer, m, n), k = instruction.writes[0].shape, instruction.reads[0].shape[2]
    tiles, sizes = _blocks(outer, m, n, k)
    in_bf16 = precision == "bf16" and instruction.attribute("operands") == ROUNDABLE
    code = _call("gemm", _operands(instruction), m, n, k, *sizes, instruction.attribute("relu"), in_bf16)
    return Tiled(instruction, tiles, code, multiplies=True)


def _sum(instruction: Instruction) -> Tiled:
    x, out = instruction.views
    if instruction.op == "sum_rows":
        x, out = (View(*view[:2], (*view.shape, 1), (*view.strides, 0)) for view in (x, out))
    rows = _fitted(x.shape[1], _ROW_ELEMENTS // _fitted(x.shape[2], 32))
    columns = _fitted(out.size, _ROW_ELEMENTS // rows)
    return Tiled(
        instruction, _count(out.size, columns), _call("sum_columns", (x, out), *x.shape, rows, columns)
    )


def _on_rows(instruction: Instruction) -> Tiled:
    rows, columns = instruction.reads[0].shape
    if columns > _LONGEST_ROW:
        raise NotImplementedError(f"`{instruction.op}` over more than {_LONGEST_ROW:,} values")
    sizes = rows_per_tile(rows, columns), _fitted(columns, _LONGEST_ROW)
    settings = [value for _, value in instruction.attributes]
    code = _call(instruction.op, _operands(instruction), rows, columns, *sizes, *settings)
    return Tiled(instruction, _count(rows, sizes[0]), code)


def _by_element(function: str, instruction: Instruction, table: View, index: View) -> Tiled:
    (outer, rows, columns), elements = table.shape, instruction.writes[0].size
    size = _fitted(elements, _ELEMENTS)
    code = _call(function, instruction.views, outer, rows, index.shape[1], columns, size)
    return Tiled(instruction, _count(elements, size), code)


def _lookup_backward(instruction: Instruction) -> Tiled:
    _, index, table = instruction.views
    (outer, rows, columns), entries = table.shape, index.shape[1]
    if entries <= _FEW_ENTRIES:
        return _by_element("short_lookup_backward", instruction, table, index)
    if rows > _LARGEST_TABLE:
        raise NotImplementedError(f"the gradient of a table of more than {_LARGEST_TABLE:,} rows")
    tiles, sizes = _blocks(outer, rows, columns, entries)
    code = _call("lookup_backward", instruction.views, rows, entries, columns, *sizes)
    return Tiled(instruction, tiles, code, multiplies=True)


_TILINGS: dict[str, Callable[[Instruction], Tiled]] = {
    **dict.fromkeys(("sum_rows", "sum_columns"), _sum),
    **dict.fromkeys(("normalize", "normalize_backward", "softmax", "softmax_backward"), _on_rows),
    "lookup": lambda instruction: _by_element("lookup", instruction, *instruction.reads),
    "lookup_backward": _lookup_backward,
}
