"""Calling a processor or an encoder on images, without a loader. Start at `routes.call`."""

from patchline.loaders.call.routes import batch_of, call

__all__ = ["batch_of", "call"]
