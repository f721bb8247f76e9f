"""Reverse-mode differentiation. A gradient is laid out like the buffer that it belongs to."""

from collections import defaultdict
from collections.abc import Sequence

from ..ir.graph import FLOAT, Graph
from ..ir.strides import View, inverse
from ..ops import OPS
from ..ops.movement import Mosaic, assemble
from ..ops.reductions import sum_over
from ..ops.value import Builder, Call, Value
from .defer import defer_copies


class _Totals:
    """The gradient of each buffer so far."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._whole: dict[int, Value] = {}  # of any shape, in the order of the buffer's elements
        self._parts: dict[int, list[Mosaic]] = defaultdict(list)
        self._reached: set[int] = set()  # through an empty view, a gradient is zero rather than None

    def add(self, view: View, gradient: Value) -> None:
        self._reached.add(view.buffer)
        if gradient.size == 0:
            return
        view = view.expanded(gradient.shape)
        gradient = sum_over(gradient, view.repeated_axes)
        view = view._replace(shape=gradient.shape)
        if self._builder.value(view).is_whole:
            return self._add_whole(view.buffer, gradient.permute(view.order))
        if (axis := view.overlapping_axis) is not None:
            for n in range(view.shape[axis]):
                self.add(self._builder.value(view).select(axis, n).view, gradient.select(axis, n))
            return
        mosaics = self._parts[view.buffer]
        for mosaic in mosaics:
            earlier = mosaic.parts.get(view[1:])
            if mosaic.put(view, earlier + gradient if earlier else gradient):
                return
        mosaics.append(Mosaic(self._builder.buffers[view.buffer].size))
        mosaics[-1].put(view, gradient)

    def _add_whole(self, buffer: int, term: Value) -> None:
        total = self._whole.get(buffer)
        if total and total.view.reshaped(term.shape):
            term = total.reshape(*term.shape) + term
        elif total:
            term = total + term.reshape(*total.shape)
        self._whole[buffer] = term

    def of(self, view: View) -> Value | None:
        """Once all uses of its buffer are differentiated. None if no gradient has reached it."""
        builder, buffer = self._builder, view.buffer
        for mosaic in self._parts.pop(buffer, ()):
            size = builder.buffers[buffer].size
            self._add_whole(buffer, assemble(builder, size, FLOAT, None, list(mosaic.parts.items())))
        total = self._whole.get(buffer)
        if total is None:
            return builder.full(view.shape, 0.0) if buffer in self._reached else None
        if not builder.value(view).is_whole:
            return total.contiguous().restrided(view.shape, view.strides, view.offset)
        return total.reshape(*view.permuted(view.order).shape).permute(inverse(view.order))


def append_gradients(
    builder: Builder, seeds: Sequence[tuple[View, Value]], wanted: Sequence[View], again: bool = False
) -> list[Value | None]:
    """As torch.autograd.grad, from (output, its gradient) pairs. Raises NotImplementedError.

    With `again`, gradients flow through the new instructions too, so that they can be differentiated in turn.
    """
    leading, path = {view.buffer for view in wanted}, []
    for each in builder.instructions:
        pairs = zip(each.inputs, each.flows, strict=False)
        if any(flows and isinstance(x, View) and x.buffer in leading for x, flows in pairs):
            leading |= each.makes
            path.append(each)

    totals = _Totals(builder)
    with builder.grad_mode(again):
        for view, gradient in seeds:
            totals.add(view, gradient)
        for op, operands, results, attributes, flows in reversed(path):
            upstream = [view and totals.of(view) for view in results]
            if not any(upstream):
                continue
            rule = OPS[op].gradient
            if isinstance(rule, str):
                raise NotImplementedError(rule)
            inputs = [
                builder.value(x, t) if isinstance(x, View) else x
                for x, t in zip(operands, flows, strict=True)
            ]
            call = Call(inputs, [view and builder.value(view, True) for view in results], dict(attributes))
            for x, gradient in zip(inputs, rule(call, *upstream), strict=False):
                if gradient and isinstance(x, Value) and x.tracked and x.view.buffer in leading:
                    totals.add(x.view, gradient)
        return [totals.of(view) for view in wanted]


def gradients_of(builder: Builder, loss: View, wanted: Sequence[View]) -> dict[View, View]:
    found = append_gradients(builder, [(loss, builder.full((), 1.0))], wanted)
    return {view: gradient.view for view, gradient in zip(wanted, found, strict=True) if gradient}


def differentiate(graph: Graph) -> Graph:
    """Gives each parameter that the loss depends on its gradient. Raises NotImplementedError."""
    graph = defer_copies(graph)  # first, so that the gradients take the layouts that it settles
    if not any(each.gradient for each in graph.residents):  # a recording with a custom backward has them
        builder = Builder(graph.buffers, graph.instructions)
        wanting = [each.view for each in graph.residents if each.role in ("parameter", "outsider")]
        gradients = gradients_of(builder, graph.loss, wanting)
        residents = [each._replace(gradient=gradients.get(each.view)) for each in graph.residents]
        graph = builder.into(graph)._replace(residents=tuple(residents))
    if any(each.gradient and each.role == "outsider" for each in graph.residents):
        raise NotImplementedError("a tensor outside the model takes a gradient")
    return graph
