"""Patches to matplotlib."""

TESTED_VERSIONS = ("3.11",)
