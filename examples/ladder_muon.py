"""Muon against AdamW on the ladder: how much compute does it save a language model?"""

from optimisers import muon

from stagebench import Arm, ladder


def study():
    return ladder("ladder_muon", Arm("Muon", optimizer=muon))
