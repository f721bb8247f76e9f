"""Attention over a fixed set of (query, key) pairs."""

from .function import sparse_attention
from .module import SparseSelfAttention
from .pattern import Pattern

__all__ = ["Pattern", "SparseSelfAttention", "sparse_attention"]
