"""Test how robust a multi-label image classifier is. The Python API is in `mlat.api`."""

__version__ = "0.1.0"
