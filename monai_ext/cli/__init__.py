"""The command line."""

from monai_ext.cli.parser import main

__all__ = ["main"]
