"""The command in another process, which is forked with PyTorch imported already."""

import contextlib
import os
from pathlib import Path

from stagebench.campaign import main
from stagebench.campaigns.isolation import Isolated


class Command:
    def __init__(self, tell):
        self._tell = tell

    def run(self, words):
        Path("driver").write_text(str(os.getpid()))
        self._tell(main(words))


def status_of(words):
    with contextlib.closing(Isolated(Command)) as process:
        return [*process.call("run", words)]
