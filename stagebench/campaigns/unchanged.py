"""Whether the baseline is still the one whose runs the ledger has, though its code may have been edited."""

import json

from stagebench.campaigns.baseline import Train
from stagebench.campaigns.ledger import Refusal
from stagebench.campaigns.saved_runs import Setting, Shelf
from stagebench.options import FIRST_TUNING_SEED
from stagebench.runner.runs import Result
from stagebench.runner.saving import replay
from stagebench.runner.study_protocol import Protocol


def check_unchanged(protocol: Protocol, shelf: Shelf, train: Train) -> None:
    """Trains one of the task's saved runs again."""
    for setting, results in shelf.read().items():
        if (setting.task, setting.copy_init) == (protocol.study.name, bool(shelf.arm.copy_init)):
            untested = {key: each for key, each in results.items() if json.loads(key)[0] >= FIRST_TUNING_SEED}
            return _check_a_run(protocol, setting, untested, train)


def _check_a_run(protocol: Protocol, setting: Setting, results: dict[str, Result], train: Train) -> None:
    scoring = protocol.worker.scoring._replace(select=setting.select)

    def again() -> Result:
        [(_, result)] = train(setting.task, scoring, setting.precision, [job])
        return result

    for job, by_seed in replay.chosen_runs(results, protocol.study.arms, of_each_config=False):
        if change := replay.disagreement(
            results[job.key], again, by_seed, protocol.options, is_suspected=False
        ):
            raise Refusal(
                f"the baseline, its settings or the data have changed since the campaign began: {job} "
                f"{change}. Undo that, and test it as an idea; or start a campaign under a new name"
            )
