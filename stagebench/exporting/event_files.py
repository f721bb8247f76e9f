"""The saved runs' curves for TensorBoard, with a folder for each run."""

import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from stagebench.exporting.folder import SavedRun
from stagebench_kernels.errors import InputError

_SUFFIX = ".stagebench"  # by which a later export knows the files that it replaces
_LONGEST_NAME = 50  # characters, of up to four bytes each


def write_events(runs: Sequence[SavedRun], out: Path) -> None:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("this format needs TensorBoard: pip install tensorboard") from None
    if not (with_curves := [run for run in runs if run.result["train_curve"]]):
        raise InputError("none of the saved runs has a curve, and an arm with `run` never does")
    for earlier in list(out.rglob(f"events.out.tfevents.*{_SUFFIX}")):
        earlier.unlink()
    for run in with_curves:
        folder = out.joinpath(*map(_folder_name, _place(run)))
        with SummaryWriter(str(folder), filename_suffix=_SUFFIX) as writer:
            for tag, step, value in _points(run):
                writer.add_scalar(tag, value, step)


def _place(run: SavedRun) -> list[str]:
    """TensorBoard's filter then picks the compared runs by one word."""
    settings = [f"{key}={value}" for key, value in run.config.items()]
    settings += [f"epochs={run.epochs}"] * bool(run.epochs) + [f"from {run.source}"] * bool(run.source)
    detail = [] if run.compared else [", ".join(settings) or "default"]
    return ["compared" if run.compared else "other", run.task, run.arm, *detail, f"seed {run.seed}"]


def _folder_name(text: str) -> str:
    """Where characters must go, a checksum keeps two names apart."""
    name = re.sub(r"[^\w =,.+()-]|^\.", "_", text)[:_LONGEST_NAME]
    return name if name == text else f"{name}-{zlib.crc32(ascii(text).encode()):08x}"


def _points(run: SavedRun) -> Iterator[tuple[str, int, float]]:
    """Formats 1 and 2 have a training loss for each epoch, and format 1 does not say how long one is."""
    result = run.result
    steps = result.get("epoch_steps")
    unit = "" if steps else " by epoch"
    by_epoch = [(epoch * (steps or 1), loss) for epoch, loss in enumerate(result["train_curve"], 1)]
    for step, loss in result.get("losses_by_step") or by_epoch:
        yield f"train{unit}", step, loss
    for epoch, value in zip(run.validation_epochs, result["validation_curve"], strict=True):
        yield f"validation{unit}", round(epoch * (steps or 1)), value
