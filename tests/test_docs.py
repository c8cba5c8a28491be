import re
from pathlib import Path

import pytest

from patchline.configs.families import FAMILIES
from patchline.configs.job import keys
from tests.helpers import SAMPLES

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.hub
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_every_setting_and_processor_is_listed():
    assert [key for key in keys() if key.partition(".")[2] not in PAGES["extraction.md"]] == []
    assert [name for name in FAMILIES if name not in PAGES["models.md"]] == []
