"""Writes the last section of docs/native.md from the compiler's rules."""

import textwrap
from pathlib import Path

import torch

from stagebench_kernels.compiler.trace.calls import VIEWS
from stagebench_kernels.compiler.trace.composite_draws import COMPOSITE_DRAWS
from stagebench_kernels.compiler.trace.lowering import RULES
from stagebench_kernels.compiler.trace.lowering.sparse_products import SPARSE_RULES

PAGE = Path(__file__).parents[1] / "docs/native.md"
HEADING = "## Every call\n"
PREFACE = """
<!-- Written by scripts/list_native_calls.py. -->
Operators and in-place forms go with their functions.
A rule may refuse a rare argument, and the message then names it.
"""
NAMESPACES = {
    "`torch` and tensor methods": (torch, torch.Tensor),
    "`torch.nn.functional`": (torch.nn.functional,),
    "`torch.linalg`": (torch.linalg,),
    "`torch.special`": (torch.special,),
    "`torch.sparse`": (torch.sparse,),
}


def section() -> str:
    native = {id(function) for function in (*RULES, *VIEWS, *COMPOSITE_DRAWS, *SPARSE_RULES)}
    paragraphs = []
    for title, owners in NAMESPACES.items():
        names = {
            name
            for owner in owners
            for name in dir(owner)
            if not name.startswith("_") and id(getattr(owner, name, None)) in native
        }
        listed = sorted(name for name in names if not (name.endswith("_") and name[:-1] in names))
        paragraphs.append(textwrap.fill(f"**{title}:** {', '.join(f'`{name}`' for name in listed)}.", 130))
    return HEADING + PREFACE + "".join(f"\n{paragraph}\n" for paragraph in paragraphs)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section())
