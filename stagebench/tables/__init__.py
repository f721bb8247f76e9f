"""Reads files as people save them. Only tables wait for Polars: `decoding` and `json_text` leave it out."""
