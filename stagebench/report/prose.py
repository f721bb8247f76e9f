"""The top of report.json: the verdict, and the sentences that are made from the figures."""

from collections.abc import Sequence

from stagebench.statistics import LOOKS, Comparison, doubts
from stagebench.statistics.verdicts import headline_fields
from stagebench.statistics.wording import (
    WITHHELD,
    config_text,
    counted,
    evidence,
    figure,
    next_step,
    outcome_phrase,
)

from .schema import BenchReport, Config, Metrics, Report, Results
from .warnings import study_warnings

FILES = ("report.json", "bench_report.json", "report.html")

STOPPING_RULE = (
    "Seeds were added in stages. The looks at "
    + ", ".join(f"{n} seeds (level {alpha:g})" for n, alpha in LOOKS.items())
    + " share one error rate of 5%. The run stops at the first look where every idea is significant at that "
    "look's level, has its interval at that level inside the margin, or is beyond the help of more seeds."
)
_PROTOCOL_LIMITS = {
    "stage2": "The stage2 protocol tunes on the test metric and the seeds that it reports, which flatters "
    "both arms; a claim should rest on the strict protocol.",
    "strict": "The verdict covers the configs that were tried, tuned on validation data with separate seeds.",
}
_TESTED = {
    "best": "Each run was tested at its best point on validation.",
    "last": "Each run was tested as it ended.",
}
SEEDS_ALONE = "covers the seeds alone, not the luck of test data that they share"
DOUBTS = {
    "still_improving": "training had not clearly levelled off",
    "untuned": "an arm was not tuned",
    "wide_margin": "the margin exceeds the room left to improve",
}


def build_report(bench: BenchReport, how_to_run: str, files: Sequence[str] = (), limits: str = "") -> Report:
    """Finds the warnings, and words the verdict. The protocol's limits are added to the study's."""
    warnings = study_warnings(bench)
    bench = bench.model_copy(update={"warnings": warnings})
    signature = bench.mechanism_signature
    return Report(
        **headline_fields(bench.comparison.verdict, signature is not None and signature.confirmed),
        confidence=max(1, 10 - len(warnings)),
        verdict=_verdict(bench),
        metrics=Metrics(
            baseline=_arm(bench.baseline.name, bench.baseline.best_cfg, bench.baseline.full, bench.metric),
            idea=_arm(bench.idea.name, bench.idea.best_cfg, bench.idea, bench.metric),
            comparison=evidence(bench.comparison),
        ),
        how_to_run=how_to_run,
        files=[*files, *FILES],
        limitations=_limitations(bench, limits),
        system_judged=True,
        bench_report=bench,
    )


def headline(bench: BenchReport) -> str:
    """The verdict in one sentence, with its budget and its doubts. Several ideas are ranked."""
    baseline, mean = baseline_phrase([bench]), figure(bench.baseline.full.mean, "diverged")
    setting = f"on {bench.track}" + (f" after {budget}" if (budget := budget_text(bench)) else "")
    if bench.other_ideas:
        ranked = "; ".join(
            f"{idea.name} ({figure(idea.mean, 'diverged')}) {outcome_phrase(c, 'it')}{_since(c)}"
            for idea, c in bench.ranking
        )
        sentence = f"By mean test {bench.metric} {setting}, against {baseline} ({mean}): {ranked}"
    else:
        c = bench.comparison
        sentence = (
            f"The idea ({bench.idea.name}) {outcome_phrase(c, baseline)} {setting}{_since(c)}: "
            f"mean test {bench.metric} {figure(bench.idea.mean, 'diverged')} against {mean}"
        )
    codes = {warning.code for warning in bench.warnings}
    found = [doubt for code, doubt in DOUBTS.items() if code in codes]
    return with_doubts(sentence, found + [f"this {SEEDS_ALONE}"] * (bench.protocol.noise == "seeds"))


def _since(c: Comparison) -> str:
    return f", since {WITHHELD[c.withheld]}" if c.withheld else ""


def budget_text(bench: BenchReport) -> str:
    """Such as "12 epochs (wide: 24 epochs)". Scripts have none."""
    protocol = bench.protocol
    names = {"baseline": bench.baseline.name, "idea": bench.idea.name}
    own = ", ".join(
        f"{names.get(key) or key.partition(':')[2]}: {counted(count, unit)}"
        for unit, budgets in (("epoch", protocol.arm_epochs), ("step", protocol.arm_steps))
        for key, count in budgets.items()
    )
    if not protocol.steps and not protocol.epochs:
        return own and f"each arm's own budget ({own})"
    shared = counted(protocol.steps, "step") if protocol.steps else counted(protocol.epochs or 0, "epoch")
    return f"{shared} ({own})" if own else shared


def with_doubts(sentence: str, found: Sequence[str]) -> str:
    return f"{sentence}; but {', and '.join(found)}." if found else f"{sentence}."


def baseline_phrase(benches: Sequence[BenchReport]) -> str:
    """Tuned means that there was a choice of rates, and that the best was not at the edge."""
    for bench in benches:
        baseline, rates = bench.baseline, bench.protocol.ranges.get("baseline", {}).get("lr")
        configs = [trial.cfg for trial in baseline.sweep] or [baseline.best_cfg]
        if doubts.untuned("", configs) or doubts.grid_edge(
            "", configs, "lr", baseline.best_cfg.get("lr"), rates
        ):
            return "the baseline"
    return "the tuned baseline"


def _verdict(bench: BenchReport) -> str:
    first = f"the idea {bench.idea.name}" if bench.other_ideas else "the idea"
    sentences = [headline(bench), evidence(bench.comparison, first), next_step(bench.comparison)]
    if bench.mechanism_signature is not None:
        held = "confirmed" if bench.mechanism_signature.confirmed else "not confirmed"
        sentences.append(f"The predicted mechanism was {held}.")
    if bench.math_check.get("passed") is False:
        sentences.append("The study's math check failed.")
    for control in bench.controls:
        phrase = outcome_phrase(control.comparison, f"the control {control.name}")
        sentences.append(f"T{first[1:]} {phrase}{_since(control.comparison)}.")
    if bench.warnings:
        sentences.append(f"Warnings: {', '.join(warning.code for warning in bench.warnings)}.")
    return " ".join(filter(None, sentences))


def _limitations(bench: BenchReport, own: str) -> str:
    protocol = bench.protocol
    tuned = any("batch_size" in grid for grid in protocol.grids.values())
    batches = f"batch size {protocol.batch_size}" + " unless a config has its own" * tuned
    budget = f"for {budget} at {batches}, " if (budget := budget_text(bench)) else ""
    sentences = [
        f"One track ({bench.track}) and one model ({bench.model}) were tested, "
        f"{budget}on {counted(bench.n_seeds, 'seed')}.",
        _PROTOCOL_LIMITS[protocol.name] if protocol.tuning_seeds else "Each arm had a single config.",
    ]
    if protocol.budgets_tried:
        sentences.append(
            f"The budget was found by trying {', '.join(map(str, protocol.budgets_tried))} epochs."
        )
    if protocol.select:
        sentences.append(_TESTED[protocol.select])
    if protocol.precision == "bf16":
        sentences.append("Matrix products and convolutions took bf16 operands.")
    if bench.runtime.device == "cuda":
        sentences.append("On the GPU, TF32 was off on every engine.")
    if protocol.noise == "seeds and test rows":
        sentences.append("p covers new seeds and new test rows, for models trained on these training rows.")
    if protocol.looks and protocol.name == "stage2":
        sentences.append("The 95% interval is that of a fixed number of seeds; it ignores the earlier looks.")
    return " ".join([*sentences, own]).strip()


def _arm(name: str, cfg: Config, results: Results, metric: str) -> str:
    start = f"{name} at {config_text(cfg)}"
    if results.mean is None:
        return f"{start}: {results.per_seed.count(None)} of {results.n} runs diverged, so there is no mean."
    scores = f"mean test {metric} {figure(results.mean)}, std {figure(results.std)}"
    return f"{start}: {scores}, on {results.n} seeds."
