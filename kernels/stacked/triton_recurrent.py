# mypy: ignore-errors
"""The kernels behind recurrent.py. A program takes ROWS rows of one model's batch through every step.

Its threads pass each step's results on through global memory, behind a barrier, so that the width does not
decide the number of registers. No address is both read and written between two barriers.

`gates` is [stack, steps, batch, 4 * WIDTH]. For a GRU it keeps reset, update, new and the hidden part of new;
for an LSTM write, forget, new and read.
"""

import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


@triton.jit
def _add_product(total, left, right, mask):
    return tl.dot(left, tl.load(right, mask, 0.0), total, input_precision="ieee")


@triton.jit(do_not_specialize=["steps", "batch"])
def scan_forward(
    states, gates, inputs, transposed_weight, bias, steps, batch,
    LSTM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    PROJECTED: tl.constexpr = (3 + LSTM) * WIDTH
    model = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.cast(steps + 1, tl.int64) * batch * WIDTH
    states += model * (1 + LSTM) * part
    transposed_weight += model * WIDTH * PROJECTED
    bias += model * PROJECTED
    for step in range(steps):
        before = states + (tl.cast(step, tl.int64) * batch + rows) * WIDTH
        after = before + tl.cast(batch, tl.int64) * WIDTH
        row = (model * steps + step) * batch + rows
        for first_column in range(0, WIDTH, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)[None, :]
            inside = (rows < batch) & (columns < WIDTH)
            zero = tl.zeros((ROWS, COLUMNS), tl.float32)
            h0, h1, h2, h3 = zero, zero, zero, zero
            for first in range(0, WIDTH, DEPTH):
                depth = first + tl.arange(0, DEPTH)
                h = tl.load(before + depth[None, :], (rows < batch) & (depth[None, :] < WIDTH), 0.0)
                weight = transposed_weight + depth[:, None] * PROJECTED + columns
                mask = (depth[:, None] < WIDTH) & (columns < WIDTH)
                h0 = _add_product(h0, h, weight, mask)
                h1 = _add_product(h1, h, weight + WIDTH, mask)
                h2 = _add_product(h2, h, weight + 2 * WIDTH, mask)
                if LSTM:
                    h3 = _add_product(h3, h, weight + 3 * WIDTH, mask)
            x, b = inputs + row * PROJECTED + columns, bias + columns
            g0 = tl.sigmoid(tl.load(x, inside, 0.0) + h0 + tl.load(b, columns < WIDTH, 0.0))
            g1 = tl.sigmoid(tl.load(x + WIDTH, inside, 0.0) + h1 + tl.load(b + WIDTH, columns < WIDTH, 0.0))
            h2 += tl.load(b + 2 * WIDTH, columns < WIDTH, 0.0)
            x2 = tl.load(x + 2 * WIDTH, inside, 0.0)
            if LSTM:
                h3 += tl.load(b + 3 * WIDTH, columns < WIDTH, 0.0)
                g2, g3 = _tanh(x2 + h2), tl.sigmoid(tl.load(x + 3 * WIDTH, inside, 0.0) + h3)
                c = g1 * tl.load(before + part + columns, inside, 0.0) + g0 * g2
                tl.store(after + part + columns, c, inside)
                tl.store(after + columns, g3 * _tanh(c), inside)
            else:
                g2, g3 = _tanh(x2 + g0 * h2), h2
                tl.store(after + columns, g2 + g1 * (tl.load(before + columns, inside, 0.0) - g2), inside)
            kept = gates + row * 4 * WIDTH + columns
            tl.store(kept, g0, inside)
            tl.store(kept + WIDTH, g1, inside)
            tl.store(kept + 2 * WIDTH, g2, inside)
            tl.store(kept + 3 * WIDTH, g3, inside)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["steps", "batch"])
def scan_backward(
    states, gates, weight, direct, total, grad_inputs, grad_hidden, steps, batch,
    LSTM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`direct` is the states' gradient from outside. `total` starts as a copy, and gains the later steps'."""
    PROJECTED: tl.constexpr = (3 + LSTM) * WIDTH
    model = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.cast(steps + 1, tl.int64) * batch * WIDTH
    weight += model * PROJECTED * WIDTH
    for done in range(steps):
        step = tl.cast(steps - 1 - done, tl.int64)
        before = model * (1 + LSTM) * part + (step * batch + rows) * WIDTH
        after = before + tl.cast(batch, tl.int64) * WIDTH
        row = (model * steps + step) * batch + rows
        for first_column in range(0, WIDTH, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)[None, :]
            inside = (rows < batch) & (columns < WIDTH)
            kept, out = gates + row * 4 * WIDTH + columns, row * PROJECTED + columns
            g0, g1 = tl.load(kept, inside, 0.0), tl.load(kept + WIDTH, inside, 0.0)
            g2, g3 = tl.load(kept + 2 * WIDTH, inside, 0.0), tl.load(kept + 3 * WIDTH, inside, 0.0)
            dh = tl.load(total + after + columns, inside, 0.0)
            if LSTM:
                squashed = _tanh(tl.load(states + after + part + columns, inside, 0.0))
                dc = tl.load(total + after + part + columns, inside, 0.0) + dh * g3 * (
                    1 - squashed * squashed
                )
                d0, d2 = dc * g2 * g0 * (1 - g0), dc * g0 * (1 - g2 * g2)
                d1 = dc * tl.load(states + before + part + columns, inside, 0.0) * g1 * (1 - g1)
                tl.store(grad_inputs + out + 3 * WIDTH, dh * squashed * g3 * (1 - g3), inside)
                earlier = tl.load(direct + before + part + columns, inside, 0.0) + dc * g1
                tl.store(total + before + part + columns, earlier, inside)
            else:
                d2 = dh * (1 - g1) * (1 - g2 * g2)
                d1 = dh * (tl.load(states + before + columns, inside, 0.0) - g2) * g1 * (1 - g1)
                d0 = d2 * g3 * g0 * (1 - g0)
                tl.store(grad_hidden + out, d0, inside)
                tl.store(grad_hidden + out + WIDTH, d1, inside)
                tl.store(grad_hidden + out + 2 * WIDTH, d2 * g0, inside)
            tl.store(grad_inputs + out, d0, inside)
            tl.store(grad_inputs + out + WIDTH, d1, inside)
            tl.store(grad_inputs + out + 2 * WIDTH, d2, inside)
        tl.debug_barrier()
        for first_column in range(0, WIDTH, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)[None, :]
            inside = (rows < batch) & (columns < WIDTH)
            dh = tl.load(direct + before + columns, inside, 0.0)
            if not LSTM:
                update = tl.load(gates + row * 4 * WIDTH + WIDTH + columns, inside, 0.0)
                dh += update * tl.load(total + after + columns, inside, 0.0)
            for first in range(0, PROJECTED, 2 * DEPTH):
                depth = first + tl.arange(0, 2 * DEPTH)
                left = grad_hidden + row * PROJECTED + depth[None, :]
                projected = tl.load(left, (rows < batch) & (depth[None, :] < PROJECTED), 0.0)
                mask = (depth[:, None] < PROJECTED) & (columns < WIDTH)
                dh = _add_product(dh, projected, weight + depth[:, None] * WIDTH + columns, mask)
            tl.store(total + before + columns, dh, inside)
        tl.debug_barrier()
