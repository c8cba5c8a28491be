"""Checks that a job's media, its settings and its models go together, before anything is written."""

from patchline.configs.job import Job
from patchline.encoders.video_adapter import video_model_of
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.loaders.probe.video_file import import_av


def check_media(job: Job) -> None:
    """Refuse video without PyAV, and video settings in a job that reads no video."""
    if job.source.media != "images":
        import_av()
    elif any(alone.processor.get("video") for alone in job.per_model().values()):
        raise PatchlineError("processor.video has no effect unless source.media (--media) is video or all")


def check_model_media(files: ModelFiles, job: Job) -> None:
    if job.source.media != "video" and video_model_of(files) is not None:
        raise PatchlineError(f"model {files.name} reads only video: set source.media (--media) to video")
