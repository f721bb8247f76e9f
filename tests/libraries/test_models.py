"""Public models, through `train`, against the plain loop."""

import pytest

from tests.libraries.public_code import MODELS
from tests.training.plain import assert_losses, loop, short


@pytest.mark.parametrize("engine", ["compiled", "vmap", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_a_plain_loop(name, engine, capsys):
    make_model, data, loss, compiled = MODELS[name]
    for run in short(make_model, data, loss, seeds=[0, 1], engine=engine):
        assert run.engine == (compiled if engine == "compiled" else engine)
        assert_losses(run.losses, loop(make_model, data, loss, seed=run.seed)[1], 1e-3)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("stagebench:")]
    assert len(lines) == (engine == "compiled" and compiled != "native")
    assert all("public_code.py:" in line and "site-packages" not in line for line in lines)
