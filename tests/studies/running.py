"""Runs a built-in study with other settings, as `--set` does."""

from importlib import import_module

from stagebench.runner.settings import configure


def configured(name, **settings):
    definition = import_module(f"stagebench.studies.{name}").study
    result = configure(definition, {key: str(value) for key, value in settings.items()})
    assert settings.keys() <= set(result.keys)
    return result.study


def bench_report(study, *, seeds=2, engine="compiled", **options):
    result = study.run(engine=engine, out=None, seeds=seeds, threads=1, quiet=True, **options)
    return result.report["bench_report"]


def signature_of(study, seeds=2):
    signature = bench_report(study, seeds=seeds)["mechanism_signature"]
    return signature["observed"], signature["confirmed"]
