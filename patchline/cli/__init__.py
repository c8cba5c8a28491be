"""The `patchline` command."""

from patchline.cli.commands import app, main

__all__ = ["app", "main"]
