"""The top of report.json: the verdict, and the sentences that are made from the figures."""

from collections.abc import Sequence

from stagebench.findings import audit_report
from stagebench.statistics import LOOKS
from stagebench.statistics.verdicts import headline_fields
from stagebench.statistics.wording import config_text, counted, evidence, figure, next_step, outcome_phrase

from .schema import BenchReport, Config, Metrics, Report, ReportWarning, Results

FILES = ("report.json", "bench_report.json", "report.html")

_STOPPING_RULE = (
    "Seeds were added in stages. The looks at "
    + ", ".join(f"{n} seeds (level {alpha:g})" for n, alpha in LOOKS.items())
    + " share one error rate of 5%. The run stops at the first look where every idea is significant at that "
    "look's level, or has its interval at that level inside the margin."
)
_LONGER_TUNING = (
    "Before the first look, tuning got more seeds while chance alone might have given the arms different "
    "configs."
)
_PROTOCOL_LIMITS = {
    "stage2": "The stage2 protocol tunes on the test metric and the seeds that it reports, which flatters "
    "both arms; a claim should rest on the strict protocol.",
    "strict": "The verdict covers the grids that were tried, tuned on validation data with separate seeds.",
}


def build_report(
    bench: BenchReport, how_to_run: str, files: Sequence[str] = (), fixed_data: bool = False, limits: str = ""
) -> Report:
    """Applies the audit's checks, and words the verdict. The protocol's limits are added to the study's."""
    warnings = [ReportWarning(code=f.code, message=f.message) for f in audit_report(bench.to_dict())]
    bench = bench.model_copy(update={"warnings": warnings})
    signature = bench.mechanism_signature
    return Report(
        **headline_fields(bench.comparison.verdict, signature is not None and signature.confirmed),
        confidence=max(1, 10 - len({warning.code for warning in warnings})),
        verdict=_verdict(bench),
        metrics=Metrics(
            baseline=_arm(bench.baseline.name, bench.baseline.best_cfg, bench.baseline.full, bench.metric),
            idea=_arm(bench.idea.name, bench.idea.best_cfg, bench.idea, bench.metric),
            comparison=evidence(bench.comparison),
        ),
        how_to_run=how_to_run,
        files=[*files, *FILES],
        limitations=_limitations(bench, fixed_data, limits),
        system_judged=True,
        bench_report=bench,
    )


def headline(bench: BenchReport) -> str:
    """The verdict in one sentence."""
    return (
        f"The idea ({bench.idea.name}) {outcome_phrase(bench.comparison, 'the tuned baseline')} on "
        f"{bench.track}: mean test {bench.metric} {figure(bench.idea.mean, 'diverged')} against "
        f"{figure(bench.baseline.full.mean, 'diverged')}."
    )


def _verdict(bench: BenchReport) -> str:
    sentences = [headline(bench), evidence(bench.comparison), next_step(bench.comparison)]
    if bench.mechanism_signature is not None:
        held = "confirmed" if bench.mechanism_signature.confirmed else "not confirmed"
        sentences.append(f"The predicted mechanism was {held}.")
    if bench.math_check.get("passed") is False:
        sentences.append("The study's math check failed.")
    for other in bench.other_ideas:
        phrase = outcome_phrase(other.comparison, "the baseline")
        sentences.append(f"The idea {other.name} {phrase} (corrected p = {figure(other.comparison.p_holm)}).")
    for control in bench.controls:
        sentences.append(f"The idea {outcome_phrase(control.comparison, f'the control {control.name}')}.")
    if bench.warnings:
        sentences.append(f"Warnings: {', '.join(dict.fromkeys(w.code for w in bench.warnings))}.")
    return " ".join(filter(None, sentences))


def _limitations(bench: BenchReport, fixed_data: bool, own: str) -> str:
    protocol = bench.protocol
    sentences = [
        f"One track ({bench.track}) and one model ({bench.model}) were tested, "
        f"for {counted(protocol.epochs, 'epoch')} "
        f"at batch size {protocol.batch_size}, on {counted(bench.n_seeds, 'seed')}.",
        _PROTOCOL_LIMITS[protocol.name],
    ]
    if fixed_data:
        sentences.append("All seeds share one data set, so p covers the randomness of training on it only.")
    if protocol.looks:
        sentences.append("The 95% interval is that of a fixed number of seeds; it ignores the earlier looks.")
    return " ".join([*sentences, own]).strip()


def stopping_rule(protocol: str) -> str:
    return f"{_STOPPING_RULE} {_LONGER_TUNING}" if protocol == "strict" else _STOPPING_RULE


def _arm(name: str, cfg: Config, results: Results, metric: str) -> str:
    start = f"{name} at {config_text(cfg)}"
    if results.mean is None:
        return f"{start}: {results.per_seed.count(None)} of {results.n} runs diverged, so there is no mean."
    scores = f"mean test {metric} {figure(results.mean)}, std {figure(results.std)}"
    return f"{start}: {scores}, on {results.n} seeds."
