"""Code that was not written for the native engine: it must lose nothing by going through `train`."""

import time
from functools import partial

import pytest
import torch
import transformers

from bench import unstacked
from stagebench import train
from stagebench.training.admission import Admission
from tests.libraries import public_code  # noqa: F401  (it lets transformers import torchvision)


@pytest.mark.parametrize("runs", [2, 24])
@pytest.mark.parametrize("name", unstacked.CASES)
def test_compiled_against_eager(race, name, runs):
    case = unstacked.CASES[name]
    epochs = {2: 24, 24: 2}[runs] if race.timed else 1
    data = unstacked.data(case, 10 if race.timed else 1)
    job = partial(
        train,
        case.make_model,
        data,
        unstacked.loss,
        seeds=range(runs),
        epochs=epochs,
        batch_size=case.batch_size,
    )
    seconds = race({engine: partial(job, engine=engine) for engine in ("compiled", "eager")}, rounds=3)
    race.record(
        f"{name}, {runs} runs: compiled's time over eager's",
        seconds["compiled"] / seconds["eager"],
        at_most=1.1,
    )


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
        {"eager": partial(train, llama, (TOKENS,), next_token, engine="eager", **options), "loop": plain_loop}
    )
    race.record(
        "a tiny Llama on eager: time over the plain loop's", seconds["eager"] / seconds["loop"], at_most=1.2
    )


def test_choosing_a_public_models_engine(race, monkeypatch):
    seconds, admit = [], Admission.admit

    def timed(*arguments):
        start = time.perf_counter()
        admitted = admit(*arguments)
        seconds[-1] += time.perf_counter() - start
        return admitted

    def job():
        seconds.append(0.0)
        train(llama, (TOKENS,), next_token, epochs=1, batch_size=16)

    monkeypatch.setattr(Admission, "admit", timed)
    race.repeat(job, rounds=3)
    race.record("a tiny Llama: seconds to choose its engine, at most", max(seconds), at_most=1)
