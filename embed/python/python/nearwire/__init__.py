"""Moves any host or GPU buffer between processes on one Linux machine."""

from ._native import __version__

__all__ = ["__version__"]
