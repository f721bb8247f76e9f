"""Reads files as people save them. `source` serves `audit` and text tracks too, so it leaves Polars out."""
