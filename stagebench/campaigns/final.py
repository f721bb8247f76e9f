"""`confirm`: an ordinary study or suite of the final baseline against the first, on the test split."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace

from stagebench.campaigns.baseline import BaselineProcess, divided
from stagebench.campaigns.ideas import Loader, as_bytes
from stagebench.campaigns.isolation import Tell
from stagebench.campaigns.ledger import BUDGETS, CLOSED, FINAL, CampaignLedger
from stagebench.campaigns.request import Request, lineage_of
from stagebench.runner.session import StudyResult, run_study
from stagebench.runner.suite_session import SuiteResult, run_suite
from stagebench.spec import StudySpec, SuiteSpec
from stagebench_kernels.errors import InputError


class Final:
    def __init__(self, tell: Tell, request: Request) -> None:
        self._tell, self._request = tell, request

    def run(self, is_suite: bool) -> None:
        """Tells the result, as bytes."""
        request, loader = self._request, Loader()
        with contextlib.closing(CampaignLedger(request.folder)) as ledger:
            adapt = functools.partial(_adapted, ledger.fact(BUDGETS) or {}, is_suite)
            first = BaselineProcess(replace(request, accepted=[]), adapt)
            lineage, _ = lineage_of(request.opened(request.definition), request.accepted, ledger, loader)
            studies = list(map(adapt, lineage.against_the_first()))
            with ledger.transaction():
                if ledger.accepted() != request.accepted:
                    raise InputError("another idea has been accepted meanwhile: confirm again")
                ledger.settle(CLOSED, True)
            facts = (
                request.options,
                request.provenance,
                request.quiet,
                functools.partial(divided, there=first.train),
            )
            result: StudyResult | SuiteResult
            result = (
                run_suite(SuiteSpec(FINAL, studies), *facts) if is_suite else run_study(studies[0], *facts)
            )
            ledger.record(FINAL, {"verdict": result.verdict, "sentence": result.report["verdict"]})
        self._tell(as_bytes(result))


def _adapted(budgets: Mapping[str, list[int]], is_suite: bool, study: StudySpec) -> StudySpec:
    epochs = budgets[study.name][0] if study.name in budgets else study.epochs
    return replace(study, name=study.name if is_suite else FINAL, epochs=epochs)
