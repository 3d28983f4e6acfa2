"""The command line: argument parsing and printing only."""

from offrl.cli.commands import main

__all__ = ["main"]
