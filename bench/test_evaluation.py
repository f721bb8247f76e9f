"""A full-batch study that is validated at every step, on the native engine against eager."""

import torch.nn.functional as F

from bench.test_graphs import Gcn, random_graph
from stagebench import Arm, Study, graph_track
from stagebench.training.engines.native.engine import forget_plans


def run_study(engine, epochs, seeds):
    """PyTorch Geometric's GCN with and without dropout. It caches its normalisation, which helps eager."""
    x, edges, y, _ = random_graph()
    track = graph_track({"x": F.normalize(x, p=1), "y": y, "edge_index": edges})
    arms = Arm("plain", lambda: Gcn(False, True, 0.0)), Arm("dropout", lambda: Gcn(False, True, 0.5))
    forget_plans()
    study = Study("full_batch", track, *arms, grid={"lr": [0.01]}, epochs=epochs, eval_every=1)
    return study.run(engine=engine, out=None, seeds=seeds, quiet=True)


def test_a_full_batch_study(race, capsys):
    size = (200, 2) if race.timed else (4, 2)
    run_study("native", 2, 2)  # pays for the imports
    results = {}
    rivals = {
        engine: lambda engine=engine: results.update({engine: run_study(engine, *size)})
        for engine in ("native", "eager")
    }
    seconds = race(rivals, rounds=2, warm_up=False)
    assert "PyTorch" not in capsys.readouterr().err
    race.record(
        "a full-batch study validated at every step: against eager",
        seconds["eager"] / seconds["native"],
        target=4,
    )
