"""Code that was not written for the native engine: it must lose nothing by going through `train`."""

import time
from functools import partial

import pytest
import torch
import transformers

from bench import unstacked
from stagebench import train
from stagebench.training.select_engine import Selector
from tests.libraries import public_code  # noqa: F401  (it lets transformers import torchvision)


@pytest.mark.parametrize("runs", [2, 24])
def test_compiled_against_eager(race, runs):
    """Every case runs a first round. The three that did worst are measured again, with more rounds."""

    def ratio(name, rounds):
        case = unstacked.CASES[name]
        seeds, epochs, batches = (range(runs), 48 // runs, 10) if race.timed else (range(min(runs, 3)), 1, 1)
        job = partial(train, case.make_model, unstacked.data(case, batches), unstacked.loss, seeds=seeds)
        job = partial(job, epochs=epochs, batch_size=case.batch_size)
        race({engine: partial(job, engine=engine) for engine in ("compiled", "eager")}, rounds, warm_up=False)
        return min(race.samples["compiled"]) / min(race.samples["eager"])

    ratios = {name: ratio(name, rounds=1) for name in unstacked.CASES}
    ratios |= {name: ratio(name, rounds=2) for name in sorted(ratios, key=ratios.get)[-3:]}
    for name, each in ratios.items():
        race.note(f"{name}, {runs} runs: compiled's time over eager's", each)
    worst = max(ratios, key=ratios.get)
    subject = f"{runs} runs of the worst of {len(ratios)} steps that native refuses ({worst})"
    race.record(f"{subject}: compiled's time over eager's", ratios[worst], at_most=1.1)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=64, **sizes))


def next_token(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


TOKENS = torch.randint(64, (160, 16), generator=torch.Generator().manual_seed(0))


def test_a_public_model_on_eager(race):
    seeds, epochs = range(2), 5 if race.timed else 1

    def plain_loop():
        for seed in seeds:
            torch.manual_seed(seed)
            optimizer = torch.optim.Adam((model := llama()).parameters())
            for batch in epochs * TOKENS.split(16):
                optimizer.zero_grad()
                next_token(model, batch).backward()
                optimizer.step()

    options = {"seeds": seeds, "epochs": epochs, "batch_size": 16, "threads": torch.get_num_threads()}
    seconds = race(
        {
            "eager": partial(train, llama, (TOKENS,), next_token, engine="eager", **options),
            "loop": plain_loop,
        },
        3,
    )
    race.record(
        "a tiny Llama on eager: time over the plain loop's", seconds["eager"] / seconds["loop"], at_most=1.2
    )


def test_choosing_a_public_models_engine(race, monkeypatch):
    seconds, select = [], Selector.select

    def timed(*arguments):
        start = time.perf_counter()
        selection = select(*arguments)
        seconds[-1] += time.perf_counter() - start
        return selection

    def job():
        seconds.append(0.0)
        train(llama, (TOKENS,), next_token, epochs=1, batch_size=16)

    monkeypatch.setattr(Selector, "select", timed)
    race.repeat(job, rounds=3)
    race.record("a tiny Llama: seconds to choose its engine, at most", max(seconds), at_most=1)
