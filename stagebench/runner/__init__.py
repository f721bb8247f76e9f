"""Runs a study: protocol -> jobs -> finished runs -> reports."""
