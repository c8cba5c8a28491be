import inspect
import re
from pathlib import Path

import pytest

from benchmarks.video_files import panning_clip
from docs import make_reference
from patchline.configs.job import keys
from patchline.processors.families import FAMILIES
from tests.helpers import PHOTOS, SAMPLES, write_files

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CONTINUOUS_PAGES = ("tutorial.md", "recipes.md")  # Their examples build on each other. All others stand alone.


@pytest.mark.hub
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(SAMPLES)
    write_files(tmp_path, {f"classes/{photo.stem}/1.jpg": photo.read_bytes() for photo in PHOTOS})
    write_files(tmp_path, {"clips/cat.mp4": panning_clip(SAMPLES / "cat.jpg", 90, 160, 3, fps=5)})
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert examples
    shared = {}
    for example in examples:
        exec(example, shared if page in CONTINUOUS_PAGES else {})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            target = folder / (path or name)
            assert target.exists(), f"{name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{name}: {path}#{anchor}"


def test_every_setting_and_processor_is_listed():
    settings = PAGES["configuration.md"] + PAGES["training.md"] + PAGES["augmentation.md"]
    assert [key for key in keys() if f"{key.rpartition('.')[2]}`" not in settings] == []
    assert [name for name in FAMILIES if name not in PAGES["processors.md"]] == []


def test_the_reference_is_what_the_docstrings_say():
    assert PAGES["reference.md"] == make_reference.page(), "run `make reference`"


@pytest.mark.parametrize("entry", list(make_reference.entries()), ids=lambda entry: entry.name)
def test_a_public_name_has_its_arguments_result_and_example(entry):
    _, sections = make_reference.parse(entry.value)
    described = [name.lstrip("*") for name, _ in make_reference.rows(sections.get("Args", ""))]
    assert described == list(entry.signature.parameters if entry.signature else ())
    if inspect.isroutine(entry.value) and entry.signature.return_annotation not in (None, "None"):
        assert "Returns" in sections
    compile(make_reference.example_code(sections["Example"]), entry.name, "exec")
