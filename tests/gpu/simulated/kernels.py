"""Gives each of our GPU kernels' launches its reference's result. The interpreter would take minutes."""

import functools
from types import SimpleNamespace

import torch
from triton.runtime.jit import JITFunction

from stagebench.training.engines.vmap import generated
from stagebench_kernels import _native
from stagebench_kernels.attention import cpu, triton_backend
from stagebench_kernels.compiler.cpu.binding import Binding, as_column, differentiate
from stagebench_kernels.compiler.cpu.plan import build_plan
from stagebench_kernels.modes import mapped
from stagebench_kernels.stacked import draws, recurrent
from tests.gpu.simulated.device import launch, on_host


def _draw(out, keys, call, count, keep, kept_value, KIND, **_):
    launch(lambda: out.copy_(draws.reference_draw(KIND, keys, call, count, keep)), [])


def _scan_forward(states, gates, inputs, transposed_weight, bias, *_, **__):
    def kernel():
        states.copy_(recurrent.reference_scan(inputs, transposed_weight.mT, bias, states[:, :, 0]))
        gates[..., : inputs.shape[-1]] = inputs
        _biases[gates.data_ptr()] = bias

    launch(kernel, [])


_biases = {}  # by the address of `gates`, in which this forward pass keeps the inputs


def _scan_backward(states, gates, weight, direct, total, grad_inputs, grad_hidden, *_, LSTM, **__):
    cell, bias = recurrent.CELLS["lstm" if LSTM else "gru"], _biases[gates.data_ptr()]

    def kernel():
        for step in reversed(range(gates.shape[1])):
            before = states[:, :, step].unbind(1)
            operands = gates[:, step, :, : weight.shape[1]], before[0] @ weight.mT + bias[:, None], *before
            leaves = [each.clone().requires_grad_() for each in operands]
            with torch.enable_grad():
                after = torch.stack(cell(leaves[0], leaves[1], leaves[2:]), 1)
            found = torch.autograd.grad(after, leaves, total[:, :, step + 1], materialize_grads=True)
            grad_inputs[:, step], grad_hidden[:, step] = found[:2]
            total[:, :, step] = direct[:, :, step] + torch.stack(found[2:], 1)
            total[:, 0, step] += found[1] @ weight

    launch(kernel, [])


_STAND_INS = {"draw": _draw, "scan_forward": _scan_forward, "scan_backward": _scan_backward}


def _run(kernel, *arguments, grid, warmup, **constants):
    if any(
        isinstance(each, torch.Tensor) and each.is_cpu for each in torch.utils._pytree.tree_leaves(arguments)
    ):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    if kernel.__name__ in _STAND_INS:
        _STAND_INS[kernel.__name__](*mapped(on_host, arguments), **constants)
    elif not warmup:  # one of attention's or a generated one, whose results are filled in below
        launch(lambda: None, [])


def _fill(targets, compute):
    pairs = [(index, on_host(each)) for index, each in enumerate(targets) if each is not None]

    def kernel():
        results = compute()
        for index, target in pairs:
            target.copy_(results[index].view(target.shape))

    launch(kernel, [])


def _attend(call, real=triton_backend.forward):
    out, saved = real(call)
    _fill([out], functools.partial(cpu.forward, call._make(map(on_host, call))))
    return out, saved


def _attend_backward(call, out, saved, grad_out, with_bias, real=triton_backend.backward):
    gradients = real(call, out, saved, grad_out, with_bias)
    call, grad_out = call._make(map(on_host, call)), on_host(grad_out)
    _fill(gradients, lambda: cpu.backward(call, *cpu.forward(call), grad_out, with_bias))
    return gradients


def _generated(graph, full_batch, precision, real=generated._program):
    """The launches are checked, and the CPU's plan of the same graph gives the results."""
    program, plan = real(graph, full_batch, precision), build_plan(graph, precision=precision)
    on_gpu, batches = program.plan.graph, program.plan.batches

    def of_run(given, run):
        def own(view):
            return given[view.buffer][run].to(graph.buffers[view.buffer].dtype).view(view.shape)

        binding = Binding(plan, [own(graph.residents[number].view) for number in plan.residents], [], [])
        pairs = zip(batches.data, graph.columns, strict=True)
        columns = [as_column(given[buffer][run].view(-1, *view.shape[1:])) for buffer, view in pairs]
        rows = (
            given[batches.rows][run]
            .view(-1, full_batch)[given[batches.cursor][run, 0], : graph.batch_size]
            .numpy()
        )
        loss, gradients = differentiate(binding, columns, rows, own(graph.progress).item(), 0, 0)
        return [torch.tensor([loss]), *(each for each in gradients if each is not None)]

    def run(given):
        program.run(given)
        given = {buffer: on_host(each) for buffer, each in given.items()}
        results = [on_gpu.loss, *(each.gradient for each in on_gpu.residents if each.gradient)]
        targets, runs = [given[view.buffer] for view in results], range(len(given[on_gpu.loss.buffer]))
        _fill(
            targets, lambda: list(map(torch.stack, zip(*(of_run(given, run) for run in runs), strict=True)))
        )

    return SimpleNamespace(plan=program.plan, run=run)


class _StackedStep:
    real = _native.StackedStep

    def __init__(self, *arguments):
        *settings, tensors = mapped(on_host, arguments)
        self._step = self.real(*settings, tensors).step
        self._written = [tensors[name] for name in ("diverged", "weights", "first", "second")]

    def step(self, stream=0, lanes=1):
        launch(functools.partial(self._step, lanes=lanes), self._written)


def install():
    JITFunction.run = _run
    triton_backend.forward, triton_backend.backward = _attend, _attend_backward
    _native.StackedStep, _native.HAS_CUDA = _StackedStep, True
    generated._program = _generated
