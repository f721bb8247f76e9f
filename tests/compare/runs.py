"""Eight seeds of two arms, on which lion has the lower values, and ways to write them."""

import json
import random
from dataclasses import asdict

import numpy as np

from stagebench.statistics import Rule, compare_family

RNG = np.random.default_rng(0)
VALUES = {"adam": RNG.normal(0.4, 0.02, 8).tolist(), "lion": RNG.normal(0.3, 0.02, 8).tolist()}
RUNS = [(seed, arm, values[seed]) for arm, values in VALUES.items() for seed in range(8)]
RUNS = RUNS[:1] + random.Random(0).sample(RUNS[1:], 15)
PAIRS = list(zip(range(8), *VALUES.values(), strict=True))


def as_json(result):
    return json.loads(json.dumps(asdict(result)))


def expected(seeds=range(8)):
    return as_json(compare_family([[[own[s] for s in seeds] for own in VALUES.values()]], Rule())[0])


EXPECTED = expected()


def csv(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
