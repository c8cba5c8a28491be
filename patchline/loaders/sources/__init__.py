"""Sources: folders, tar shards, Parquet files, lists and a user's own iterables, each as an iterable of samples."""

from patchline.loaders.sources.opening import SourceSpec, open_configured, open_mixture, open_source
from patchline.loaders.sources.streams import UserStream

__all__ = ["SourceSpec", "UserStream", "open_configured", "open_mixture", "open_source"]
