"""Writes the Triton code for one tile of an elementwise chain."""

from math import prod

from ..ir.graph import Graph, Instruction, is_integer, is_wide
from ..ir.strides import Shape, View

# As in csrc/cpu/operators/elementwise.cpp. A flag is the float 0 or 1.
_OF_ANY = {
    "copy": "{0}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "relu": "tl.where({0} < 0, 0, {0})",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0))",
    **{
        name: f"tl.where({{0}} {sign} {{1}}, 1.0, 0.0)"
        for name, sign in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
}
_OF_INTEGERS = _OF_ANY | {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_NORMAL_CDF = "(0.5 + 0.5 * tl.erf({0} * 0.7071067811865476))"
_OF_FLOATS = _OF_ANY | {
    **{name: f"tl.{name}({{0}})" for name in ("floor", "exp", "log", "sin", "cos", "sigmoid", "erf")},
    **{
        name: f"libdevice.{name}({{0}})"
        for name in ("expm1", "log1p", "tanh", "asin", "acos", "asinh", "acosh")
    },
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "atan2", "copysign", "fmod", "hypot")},
    "round": "libdevice.rint({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "div": "{0} / {1}",
    "gate": "tl.where({1} <= 0, 0.0, {0})",
    "log_sigmoid": "tl.where({0} > 0, 0.0, {0}) - libdevice.log1p(tl.exp(-tl.abs({0})))",
    "gelu": "{0} * " + _NORMAL_CDF,
    "gelu_slope": _NORMAL_CDF + " + {0} * tl.exp({0} * {0} * -0.5) * 0.3989422804014327",
    "silu": "{0} * tl.sigmoid({0})",
    "silu_slope": "tl.sigmoid({0}) * (1 + {0} * (1 - tl.sigmoid({0})))",
    "elu": "tl.where({0} > 0, {0}, {1} * libdevice.expm1({0}))",
}


def chain_code(graph: Graph, instruction: Instruction, size: int) -> list[str]:
    """For a tile of `size` elements. Raises NotImplementedError."""
    inputs, outputs, shape = instruction.inputs, instruction.writes, instruction.writes[0].shape
    if instruction.op == "integer":
        dtype = graph.buffers[outputs[0].buffer].dtype
        if is_integer(dtype) and not is_wide(dtype):
            raise NotImplementedError(f"arithmetic in {dtype}")
        formulas, kind = _OF_INTEGERS, "tl.int64"
        steps = [(instruction.attribute("function"), range(len(inputs)), 0)]
    else:
        formulas, kind, steps = _OF_FLOATS, "tl.float32", instruction.attribute("steps")
    lines = [f"element = tile * {size} + tl.arange(0, {size})", *_coordinates(shape)]
    inside = "" if prod(shape) % size == 0 else f", element < {prod(shape)}"
    for number, x in enumerate(inputs):
        if isinstance(x, View):
            lines.append(f"v{number} = tl.load({_address(x)}{inside}).to({kind})")
        else:
            lines.append(f"v{number} = tl.full(({size},), {literal(x)}, {kind})")
    for number, (function, arguments, output) in enumerate(steps, len(inputs)):
        if function not in formulas:
            raise NotImplementedError(f"the function `{function}`")
        lines.append(f"v{number} = ({formulas[function].format(*[f'v{n}' for n in arguments])}).to({kind})")
        if output is not None:
            lines.append(f"tl.store({_address(outputs[output])}, v{number}{inside})")
    return lines


def literal(number: object) -> str:
    return f"float('{number}')" if repr(number) in ("inf", "-inf", "nan") else repr(number)


def pointer(view: View) -> str:
    return f"b{view.buffer} + {view.offset}"


def _coordinates(shape: Shape) -> list[str]:
    inner = [
        f"i{axis} = element // {prod(shape[axis + 1 :])} % {shape[axis]}" for axis in range(1, len(shape))
    ]
    return [f"i0 = element // {prod(shape[1:])}", *inner]


def _address(view: View) -> str:
    if view.is_contiguous:
        return f"{pointer(view)} + element"
    return " + ".join([pointer(view), *(f"i{axis} * {stride}" for axis, stride in enumerate(view.strides))])
