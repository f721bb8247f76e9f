"""What the two processes of a test are given: that of the idea, and that of the baseline."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagebench.campaigns.ideas import Idea, Loader
from stagebench.campaigns.ledger import CampaignLedger, Entry, Refusal
from stagebench.campaigns.lineage import Definition, Lineage
from stagebench.options import Options
from stagebench.runner import shipping
from stagebench.runner.pickling import unpickled
from stagebench.runner.pool.parcels import Parcel
from stagebench.runner.provenance import Provenance
from stagebench.spec import Arm
from stagebench_kernels.errors import InputError


@dataclass(frozen=True)
class Request:
    """`accepted` are the ideas that made up the baseline as the test began."""

    folder: Path
    fdr: float
    accepted: Sequence[Entry]
    definition: Parcel
    torch_settings: dict[int, Any]
    options: Options
    provenance: Provenance
    quiet: bool
    timeout: float | None

    def opened(self, parcel: Parcel) -> Any:
        shipping.apply_settings(self.torch_settings)
        return unpickled(parcel.read(), apart=True)


def lineage_of(
    definition: Definition, accepted: Sequence[Entry], ledger: CampaignLedger, loader: Loader
) -> tuple[Lineage, list[tuple[Idea, Arm]]]:
    """With the accepted ideas, as they were kept and as they are loaded."""
    loaded = [(idea, loader.load(idea)) for idea in map(ledger.idea_of, accepted)]
    configs = {name: task["config"] for entry in accepted[-1:] for name, task in entry.tasks.items()}
    return Lineage(definition, [arm for _, arm in loaded], configs), loaded


@contextlib.contextmanager
def no_fault_of_the_idea(what: str = "the baseline") -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except InputError as error:
        raise Refusal(f"{what}: {error}") from error
