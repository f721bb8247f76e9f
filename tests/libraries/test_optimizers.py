"""Public optimisers, through `train`, against the loop that their own documentation gives."""

import pytest
import pytorch_optimizer
import schedulefree
import torch

from tests.libraries.public_code import timm
from tests.training.plain import (
    ENGINES,
    assert_losses,
    assert_states,
    counting_python_steps,
    mlp,
    mse,
    short,
    table,
)


def lookahead(weights, lr):
    return pytorch_optimizer.Lookahead(torch.optim.AdamW(weights, lr), k=2)


def sam(weights, lr):
    return pytorch_optimizer.SAM(weights, torch.optim.SGD, lr=lr)


def wrapped(weights, lr):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(weights, lr))


# How each is called in a plain loop.
BARE = [
    schedulefree.AdamWScheduleFree,
    schedulefree.SGDScheduleFree,
    wrapped,
    pytorch_optimizer.ScheduleFreeAdamW,
    pytorch_optimizer.Lion,
    pytorch_optimizer.Prodigy,
    pytorch_optimizer.SOAP,
    lookahead,
    timm.optim.Lamb,
]
AFTER_A_BACKWARD_PASS = [sam]
WITH_A_CLOSURE = [schedulefree.AdamWScheduleFreeClosure]
WITH_A_GRAPH = [pytorch_optimizer.AdaHessian, pytorch_optimizer.SophiaH, timm.optim.Adahessian]


def documented_loop(kind, seed, epochs=2):
    torch.manual_seed(seed)
    optimizer, losses = kind((model := mlp()).parameters(), lr=0.01), []
    getattr(optimizer, "train", model.train)()
    for batch in epochs * list(zip(*(column.split(8) for column in table()), strict=True)):

        def closure(batch=batch):
            model.zero_grad()
            (loss := mse(model, *batch)).backward(create_graph=kind in WITH_A_GRAPH)
            return loss

        losses.append(closure().item())
        optimizer.step(*[closure] * (kind in AFTER_A_BACKWARD_PASS + WITH_A_CLOSURE))
    getattr(optimizer, "eval", model.eval)()
    return model, losses


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("kind", "engine"),
    [(kind, engine) for kind in BARE + AFTER_A_BACKWARD_PASS + WITH_A_CLOSURE for engine in ENGINES]
    + [(kind, "compiled") for kind in WITH_A_GRAPH],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_an_optimiser_trains_as_in_its_own_loop(kind, engine):
    for run in short(
        optimizer=lambda model, lr: kind(model.parameters(), lr=lr), seeds=[0, 1], engine=engine
    ):
        model, losses = documented_loop(kind, run.seed)
        assert run.engine == ("eager" if kind in WITH_A_GRAPH else engine)
        assert_losses(run.losses, losses, 1e-3)
        assert_states(run.model, model, 1e-3)


def classes(module, names):
    return [getattr(module, name) for name in names.split()]


DENSE_FIRST_ORDER = classes(
    torch.optim, "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD"
)
# Well-known methods, whether or not their code can be recorded.
TWENTY = [
    *classes(pytorch_optimizer, "Lion AdaBelief Adan AdEMAMix ADOPT MADGRAD Ranger Yogi Prodigy SOAP"),
    *classes(timm.optim, "Lamb Lars AdamP NAdamW LaProp Mars"),
    *classes(schedulefree, "AdamWScheduleFree SGDScheduleFree"),
    lookahead,
    sam,
]


def test_most_optimisers_run_without_python_between_the_steps(capsys):
    in_python, kinds = {}, DENSE_FIRST_ORDER + TWENTY
    for kind in kinds:
        with counting_python_steps() as steps:
            [run] = short(
                optimizer=lambda model, lr, kind=kind: kind(model.parameters(), lr=lr),
                epochs=20,
                engine="native",
            )
        model, losses = documented_loop(kind, run.seed, epochs=20)
        assert_losses(run.losses, losses, 1e-3)
        assert_states(run.model, model, 1e-3)
        if said := capsys.readouterr().err:
            in_python[kind.__name__] = said
        else:
            assert steps.call_count < len(losses) / 3, kind
    assert len(in_python) <= 0.2 * len(kinds), in_python
    assert not in_python.keys() & {"Adafactor", "Prodigy", "SOAP"}, in_python
