"""What patchline makes of a model, without fetching its weights."""

from patchline.configs.job import Job
from patchline.configs.model_files import ModelFiles
from patchline.configs.processor import resolve_processor
from patchline.encoders.load import describe_route


def describe_model(job: Job) -> dict[str, str]:
    files = ModelFiles(job.model.name, job.model.revision)
    processor = resolve_processor(files, job.processor)
    origin = {"model": files.name, "revision": files.revision or "none (a local folder)"}
    return origin | processor.describe() | {"encoder": describe_route(files)}
