"""Gain graphs: graphs whose edges carry elements of a group, and their (2,3,1,0) sparsity."""

from stagebench.gain.gain_graph import GainGraph
from stagebench.gain.groups import Cyclic, Dihedral

__all__ = ["Cyclic", "Dihedral", "GainGraph"]
