"""Reads files as people save them. `decoding` serves `audit` and text tracks too, so it leaves Polars out."""
