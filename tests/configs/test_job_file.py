import json
from pathlib import Path

import pandas as pd
import pytest
import yaml

import patchline
from patchline import PatchlineError
from patchline.configs.job import json_schema
from patchline.configs.job_file import load_job
from patchline.io.model_files import ModelFiles
from tests.helpers import PHOTOS, jpeg, tar_of, write_files

CONFIGS = Path(__file__).parents[2] / "configs"
SMALLEST = "source: café\nmodel: facebook/dinov2-small\noutput: out\n"


@pytest.fixture
def load(tmp_path):
    return lambda text, **overrides: load_job(write_files(tmp_path, {"job.yaml": text}) / "job.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_every_way_of_saving_reads_the_same(load, encoding):
    assert load(SMALLEST.replace("\n", "\r\n").encode(encoding)) == load(SMALLEST)


def test_paths_start_at_the_file_and_ids_do_not_depend_on_where_it_is(tmp_path, tiny_vit, monkeypatch):
    folder = write_files(tmp_path / "[a] job", {"a/1.jpg": jpeg(), "b/2.jpg": jpeg(), "3.jpg": jpeg()})
    write_files(folder, {"job.yaml": "source: [a, b/*.jpg, 3.jpg]\nmodel: model\noutput: out"})
    (folder / "model").symlink_to(tiny_vit)
    monkeypatch.chdir(tmp_path)
    patchline.run("[a] job/job.yaml")
    assert list(pd.read_parquet(folder / "out")["id"]) == ["a/1.jpg", "b/2.jpg", "3.jpg"]
    assert patchline.run(folder / "job.yaml", {"source": "[a] job/b", "output": "typed"}).embedded == 1
    assert (tmp_path / "typed").is_dir()


def test_variables_expand_and_stay_values(load, monkeypatch):
    monkeypatch.setenv("SIZE", "8")
    monkeypatch.setenv("ODD", "a: [b] #c $SIZE")
    job = load("source: [$ODD, '${NOT_SET:-2024}/$$1']\nmodel: {revision: 1.10}\nloader:\n  batch_size: ${SIZE}")
    assert job.source.paths == ["a: [b] #c $SIZE", "2024/$1"]
    assert (job.model.revision, job.loader.batch_size) == ("1.10", 8)


def test_set_wins_over_the_file_key_by_key(load):
    text = (
        SMALLEST
        + "loader:\n  batch_size: 2\n  threads: 010\n  backend: pillow\nprocessor:\n  rescale_factor: 1e-2\nrun:\n"
    )
    job = load(text, **{"loader.batch_size": 5, "model.revision": "v1", "loader.backend": None})
    assert job.loader.backend == "auto"
    assert (job.loader.batch_size, job.loader.threads, job.processor) == (5, 10, {"rescale_factor": 0.01})
    assert (job.model.name, job.model.revision) == ("facebook/dinov2-small", "v1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loader:\n  threads: 2\n  batchsize: 3", r"job\.yaml, line 6: .*loader\.batchsize.*mean loader\.batch_size"),
        ("batch_size: 3", r"line 4: .*did you mean loader\.batch_size"),
        ("featurs:\n  dim: 3", r"line 5: .*featurs\.dim.*did you mean features\.dim"),
        ("outptu: x", r"line 4: .*did you mean output\?"),
        ("processor:\n  max_pixel: 3", r"line 5: .*did you mean processor\.max_pixels"),
        ("features:\n  pooling: maen", r"line 5: setting features\.pooling is 'maen'.*did you mean mean"),
        ("loader: {batch_size: -1}", r"line 4: setting loader\.batch_size is -1"),
        (
            "loader:\n  augment:\n    crop: yes\n    crop_scale: [0.1, 7]",
            r"line 7: setting loader\.augment\.crop_scale",
        ),
        ("run:\n  device: gpu", r"line 5: .*run\.device.*cuda"),
        ("processor: {do_normalise: false}", r"line 4: .*did you mean processor\.do_normalize"),
        ("loader: {batch_size: .e5, strict: !!bool maybe}", r"line 4: .*batch_size is '\.e5'.*strict is 'maybe'"),
        ("loader: {seed: 1}\nloader.seed: 2", r"line 5: loader\.seed is set twice"),
        ("output: again", "line 4: output is set twice"),
        ("run:\n  ray: $NOT_SET", "line 5: the environment variable NOT_SET is not set"),
        ("run:\u00a0local\nloader: {}", "line 5: this is not YAML.*no-break spaces"),
        ("run:\n\tray: local", "line 5: this is not YAML"),
        ("loader:\n  seed: !!python/name:os.system", "line 5: this is not YAML"),
        ("loader: &loop\n  augment: *loop", "at most 8 deep"),
        ("---\nsource: more", "line 4: this is not YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line_before_any_download(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(ModelFiles, "find", None)
    with pytest.raises(PatchlineError, match=message):
        patchline.run(write_files(tmp_path, {"job.yaml": SMALLEST + text}) / "job.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "must hold keys"), ("output: x", "has no source"), ("source: x", "has no output"), (b"\xe9", "UTF-8")],
)
def test_a_file_that_is_no_job(tmp_path, text, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.run(write_files(tmp_path, {"job.yaml": text}) / "job.yaml")


def test_the_json_schema_is_current_and_takes_the_recipes():
    import jsonschema

    schema = json.loads((CONFIGS / "schema.json").read_text())
    assert schema == json_schema(), "run: patchline schema > configs/schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    for recipe in CONFIGS.glob("*.yaml"):
        validator.validate(yaml.safe_load(recipe.read_text()))
    assert validator.is_valid({"source": ["a", "b"], "model": {"name": "x"}})
    assert not validator.is_valid({"loader": {"batchsize": 1}})


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    shards = {f"{n}.tar": tar_of({"a.jpg": PHOTOS[n].read_bytes()}) for n in range(2)}
    write_files(tmp_path, shards | {f"classes/{photo.stem}/1.jpg": photo.read_bytes() for photo in PHOTOS})
    write_files(tmp_path, {"captions.csv": "path,caption\n" + "".join(f"{photo},{photo.stem}\n" for photo in PHOTOS)})
    monkeypatch.setenv("CAPTIONED", str(tmp_path / "captions.csv"))
    for name, path in {"OUT": "out", "CLASSES": "classes", "SHARDS": "{0..1}.tar"}.items():
        monkeypatch.setenv(name, str(tmp_path / path))


@pytest.mark.hub
@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize("recipe", sorted(path.name for path in CONFIGS.glob("*.yaml")))
def test_the_recipes_run(tmp_path, recipe):
    report = patchline.run(CONFIGS / recipe)
    assert (report.finished, report.rejects) == (True, [])
    assert len(pd.read_parquet(tmp_path / "out")) == (2 if "shards" in recipe else 4)


@pytest.mark.hub
@pytest.mark.usefixtures("inputs")
def test_the_same_file_makes_a_training_loader():
    loader = patchline.Loader.from_config(CONFIGS / "classification.yaml", {"loader.batch_size": 3}, drop_last=True)
    (batch,) = loader
    assert [loader.classes[label] for label in batch.labels] == [id_.partition("/")[0] for id_ in batch.ids]
    assert batch.pixels.shape == (3, 3, 224, 224)
