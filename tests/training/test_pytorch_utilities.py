"""PyTorch's own utilities, and attributes that a step computes, train on the native engine."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from stagebench import InputError
from stagebench.training.guard import checkpointing
from tests.training.plain import (
    assert_losses,
    assert_states,
    counting_python_steps,
    loop,
    mlp,
    mse,
    short,
    table,
)
from tests.training.test_guard import around, prepared

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


def checkpointed(reentrant, **options):
    def loss(model, x, y):
        return mse(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant, **options), x, y)

    return {"loss": loss}


def keeping_a_penalty(self, h):
    self.activations, self.penalty = h.detach(), h.square().mean()
    return h


def pruning_by_stages(model):
    model.steps += 1
    if model.steps == 7:
        prune.l1_unstructured(model[0], "weight", 0.25)


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.25)
    model.steps = 0


NATIVE = {
    "prune": prepared(pruned),
    "weight_norm": prepared(lambda model: parametrizations.weight_norm(model[0])),
    "weight_norm as a hook": prepared(lambda model: nn.utils.weight_norm(model[0], dim=None)),
    "spectral_norm": prepared(lambda model: parametrizations.spectral_norm(model[0])),
    "spectral_norm as a hook": prepared(lambda model: nn.utils.spectral_norm(model[0])),
    "orthogonal": prepared(lambda model: parametrizations.orthogonal(model[0], orthogonal_map="cayley")),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "checkpoint_sequential": {
        "loss": lambda model, x, y: mse(
            lambda x: checkpoint_sequential(model, 2, x, use_reentrant=False), x, y
        )
    },
    "cumulative BatchNorm": prepared(lambda model: model.insert(0, nn.BatchNorm1d(4, momentum=None))),
    "a kept penalty": around(keeping_a_penalty, penalty=None)
    | {"loss": lambda model, x, y: mse(model, x, y) + model.penalty},
}


def attributes(model):
    layers = model.named_modules()
    return {(at, name): x for at, layer in layers for name, x in vars(layer).items() if torch.is_tensor(x)}


def trained(engine, **options):
    """Gives the run, once it has matched a plain loop."""
    options |= {"data": table(20), "epochs": 5}
    [run], (model, losses) = short(**options, engine=engine), loop(**options)
    assert_losses(run.losses, losses)
    assert_states(run.model, model)
    torch.testing.assert_close(attributes(run.model), attributes(model), rtol=1e-4, atol=1e-4)
    return run


@pytest.mark.parametrize("name", NATIVE)
def test_it_trains_natively_as_in_a_plain_loop(name, capsys):
    with counting_python_steps() as steps:
        assert trained("native", **NATIVE[name]).engine == "native"
    assert not capsys.readouterr().err and steps.call_count < 12


def with_the_last_steps(self, h):
    before, self.last_mean = self.last_mean, h.detach().mean()
    return h - before


def with_an_older_one(self, h):
    self.older, self.old = self.old, h.detach().mean()
    return h


def shrinking_by_it(model):
    model[0].weight_orig.sub_(0.1 * model[0].weight)


OTHERS = {
    "prune again, by the last step's weight": prepared(pruned) | {"after_step": pruning_by_stages},
    "an attribute that is read first": around(with_the_last_steps, last_mean=torch.zeros(())),
    "an attribute that is handed on": around(with_an_older_one, old=torch.zeros(()), older=torch.ones(())),
    "a hook that reads a computed weight": prepared(pruned) | {"after_step": shrinking_by_it},
    "BatchNorm that a checkpoint runs twice": checkpointed(True)
    | {"make_model": lambda: mlp().insert(1, nn.BatchNorm1d(8, affine=False)).insert(1, nn.Tanh())},
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_needs_python_still_matches(name, capsys):
    trained("compiled", **OTHERS[name])
    assert capsys.readouterr().err


def test_dropout_may_be_checkpointed():
    [run] = short(lambda: mlp().insert(1, nn.Dropout()), **checkpointed(False))
    assert run.engine == "native"


def test_a_checkpoint_that_saves_much_memory_is_kept(monkeypatch, capsys):
    monkeypatch.setattr(checkpointing, "_MOST_BYTES", 100)
    assert trained("compiled", **checkpointed(False)).engine == "eager"
    assert "saves much memory" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["prune", "checkpoint"])
def test_no_stack_takes_them(name):
    with pytest.raises(InputError, match="the vmap engine cannot run this"):
        short(**NATIVE[name], engine="vmap")


@pytest.mark.parametrize("averaging", ["swa_multi_avg_fn", "ema_multi_avg_fn", "ema_avg_fn"])
def test_an_averaged_model_is_part_of_the_update(averaging, capsys):
    def hook(run):
        if run.step == 1:
            function = getattr(optim.swa_utils, f"get_{averaging}")()
            run.evaluated = optim.swa_utils.AveragedModel(
                run.model, **{averaging[4:]: function}, use_buffers="ema" in averaging
            )
        run.evaluated.update_parameters(run.model)

    options = {"make_model": lambda: mlp().insert(0, nn.BatchNorm1d(4)), "after_step": hook, "epochs": 5}
    with counting_python_steps() as steps:
        [run] = short(**options, engine="native")
    assert not capsys.readouterr().err and steps.call_count < 8
    assert_states(run.evaluated, short(**options, engine="eager")[0].evaluated)
