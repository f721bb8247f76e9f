"""Reads the equations of torch.einsum."""

from collections import Counter
from collections.abc import Sequence


def explicit(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits for the axes of an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(c for c, n in Counter(inputs).items() if n == 1 and c.isalpha()))
    counts = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    hidden = "0123456789"[: max(counts)]
    terms = [term.replace("...", hidden[max(counts) - n :]) for term, n in zip(terms, counts, strict=True)]
    return terms, output.replace("...", hidden)
