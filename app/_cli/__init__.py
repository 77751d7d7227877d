"""The `callboard` command."""

from callboard._cli.entry import main

__all__ = ["main"]
