"""Numbers and indices that change by step mean in a recorded update what they mean to PyTorch."""

import enum
import math

import pytest
import torch
from torch import nn

from tests.training.plain import assert_losses, assert_states, mlp, short, table

fast = pytest.mark.parametrize("engine", ["vmap", "native"])
STEPS = 30
DECAY = torch.linspace(1, 0.9, STEPS)


class Phase(enum.IntEnum):
    RESET = 10


def with_buffers():
    model = mlp()
    model.register_buffer("mask", torch.ones(4))
    model.register_buffer("tokens", torch.tensor(0))
    return model


def announced(capsys, engine, **options):
    """Holds the runs against eager's."""
    options = {"make_model": with_buffers, "data": table(20), "epochs": STEPS // 3, **options}
    runs = short(engine=engine, **options)
    said = capsys.readouterr().err
    for run, plain in zip(runs, short(engine="eager", **options), strict=True):
        assert_losses(run.losses, plain.losses, 1e-4)
        assert_states(run.model, plain.model)
        assert torch.equal(run.model.tokens, plain.model.tokens)
    return said


def counted(run, dtype):
    return run.notes.setdefault("count", torch.zeros((), dtype=dtype)).add_(1)


def compares_a_counter(run):
    run.model[0].weight.mul_(torch.where(counted(run, torch.float32) / 10 >= 0.7, 1.0, 0.8))


def meets_an_enum(model, step):
    if step == Phase.RESET:
        model[0].weight.zero_()


def counts_tokens(model, step):
    model.tokens += 1_000_003 + step


def truncates(model, step):
    model.tokens += torch.zeros_like(model.tokens).fill_(step - 1e-9)


def divides(model, step):
    epoch, batch = divmod(step, 3)
    model[0].bias.add_(0.01 * epoch - 0.02 * batch)


def reads_a_table(model, step):
    model[0].weight.mul_(DECAY[step])


def fills(model, step):
    model[0].bias.add_(torch.full_like(model[0].bias, fill_value=0.001 * step))


def builds_a_mask(model, step):
    model.mask.masked_fill_(torch.arange(4) == step // 10, 0.1 * step)


def divides_by_a_counter(run):
    run.model.tokens += 41 / (counted(run, torch.float32) + 31) >= 1


def raises_a_counter(run):
    run.model.tokens += 7 ** counted(run, torch.int64) % 5


def doubles(model):
    model.tokens += 1
    model.tokens <<= 1


@fast
@pytest.mark.parametrize(
    "hook",
    [
        compares_a_counter,
        meets_an_enum,
        counts_tokens,
        truncates,
        divides,
        reads_a_table,
        fills,
        builds_a_mask,
        divides_by_a_counter,
        raises_a_counter,
    ],
)
def test_what_is_recorded(hook, engine, capsys):
    assert not announced(capsys, engine, after_step=hook)


def prunes_by_step(model, step):
    if step < 15:
        model.mask[step // 5] = 0
    model[0].weight.mul_(model.mask)


def clamps_the_longest_row(model, step):
    weight = model[0].weight
    weight[weight.norm(dim=1).argmax()][:2].mul_(1 - torch.tensor(step).eq(9) * 0.5)


def holds_a_row(model, step):
    row = model[0].weight[step % 8]
    model[0].weight.mul_(1 - torch.tensor(step).eq(9) * 0.5)
    model.mask.add_(row)


def counts_far(model, step):
    model.tokens += 1_000_003 * step


def keeps_the_largest(model, step):
    weight = model[0].weight
    weight.mul_(weight.abs() >= weight.abs().flatten().topk(30 - step // 10).values[-1])


def calls_an_operator(model):
    torch.ops.aten.mul_.Scalar(model[0].weight, 0.95)


def starts_to_drop(model, step):
    model[0].bias.copy_(nn.functional.dropout(model[0].bias, step // 9 % 2 * 0.5))


def compares_coarsely(model):
    model.tokens += (torch.full((2,), 0.3).bfloat16() > 0.3).sum()


def wraps_around(model, step):
    model.tokens += model.tokens.byte() + step


@fast
@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (calls_an_operator, "torch.ops.aten.mul_"),
        (starts_to_drop, "Python runs between"),
        (compares_coarsely, "meets a tensor in torch.bfloat16"),
        (wraps_around, "meets a tensor in torch.uint8"),
        (prunes_by_step, "writes through an index"),
        (clamps_the_longest_row, "writes through an index"),
        (holds_a_row, "while it holds a part"),
        (counts_far, "above 16,777,216"),
        (keeps_the_largest, "topk"),
    ],
)
def test_what_is_left_to_python(hook, cause, engine, capsys):
    assert cause in announced(capsys, engine, after_step=hook)


@fast
def test_a_shift_in_place_happens_once_a_step(engine, capsys):
    announced(capsys, engine, after_step=doubles)


def test_native_keeps_a_counter_in_double_precision(capsys):
    def hook(run):
        run.model.tokens += (counted(run, torch.float64) - 1e-9).floor().long()

    assert not announced(capsys, "native", after_step=hook)


@fast
def test_the_sign_of_a_zero_tells_configs_apart(engine, capsys):
    def hook(model, side):
        model[0].bias.add_(math.copysign(0.05, side))

    assert not announced(capsys, engine, after_step=hook, grid={"lr": [0.01], "side": [0.0, -0.0]})


@pytest.mark.parametrize("written", ["part", "whole"])
@pytest.mark.parametrize("spelling", ["index", "einsum"])
def test_a_loss_that_writes_to_a_view_only_where_no_audit_looks(spelling, written, capsys):
    def loss(model, x, y, progress):
        whole = model(x).detach()
        part = whole[y[:, 0].argmax()] if spelling == "index" else torch.einsum("ij->ji", whole)
        (part if written == "part" else whole).add_(((progress > 0.3) & (progress < 0.5)).float())
        return nn.functional.mse_loss(model(x), y + whole.mean() + part.mean())

    assert "copy here" in announced(capsys, "compiled", loss=loss, seeds=range(4))


def test_vmap_refuses_a_write_to_a_selected_row():
    def loss(model, x, y):
        outputs = model(x)
        outputs[y[:, 0].argmax()].clamp_(max=100)
        return nn.functional.mse_loss(outputs, y)

    with pytest.raises(Exception, match="changes in place after another has selected"):
        short(loss=loss, engine="vmap")
