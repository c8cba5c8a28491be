"""A job file and `--set` read the same YAML."""

import pytest

from patchline import PatchlineError
from patchline.configs.build import build_job, parse_assignment
from patchline.configs.job_file import load_job

TOO_DEEP = "nested at most 8 deep"
TOO_LARGE = "aliases may stand for at most 100,000 characters"


@pytest.fixture(params=["file", "--set"])
def read(request, tmp_path):
    """The value of `processor.size`, written as `text`."""

    def from_file(text):
        (tmp_path / "job.yaml").write_text(f"source: photos\nprocessor:\n  size: {text}\n")
        return load_job(tmp_path / "job.yaml", {}).processor["size"]

    def from_flag(text):
        return build_job(dict([parse_assignment(f"processor.size={text}")])).processor["size"]

    return from_file if request.param == "file" else from_flag


def bomb(levels, width, form):
    """A mapping in which each value is `form` around `width` aliases of the one before."""
    values = [f"a{n}: &a{n} " + form % ", ".join([f"*a{n - 1}"] * width) for n in range(1, levels)]
    return "{a0: &a0 {k: lol}, " + ", ".join(values) + "}"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1.5E3", 1500.0),
        ("010", 10),
        ("-010", -10),
        ("+08", 8),
        ("0x10", 16),
        ("1_000", 1000),
        ("'010'", "010"),
        ("[1e-3, 010, .5]", [0.001, 10, 0.5]),
        ("{height: &side 0224, width: *side}", {"height": 224, "width": 224}),
    ],
)
def test_numbers(read, text, value):
    assert repr(read(text)) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("[" * 5000 + "]" * 5000, TOO_DEEP, id="lists"),
        pytest.param("{a: " * 5000 + "}" * 5000, TOO_DEEP, id="mappings"),
        pytest.param("{? " + "a." * 5000 + "a : 1}", TOO_DEEP, id="dots"),
        pytest.param("&a {b: *a}", TOO_DEEP, id="loop"),
        pytest.param(bomb(2000, 1, "[%s]"), TOO_DEEP, id="chain"),
        pytest.param(bomb(5, 200, "[%s]"), TOO_LARGE, id="list bomb"),
        pytest.param(bomb(30, 200, "{<<: [%s]}"), TOO_LARGE, id="merge bomb"),
        pytest.param(f"[&a {'x' * 50_000}, *a, *a, *a]", TOO_LARGE, id="long text"),
    ],
)
def test_limits(read, text, message):
    with pytest.raises(PatchlineError, match=message):
        read(text)


def test_a_list_of_paths_has_the_limits_too():
    with pytest.raises(PatchlineError, match=f"--set source.*{TOO_DEEP}"):
        parse_assignment("source=" + "[" * 5000 + "]" * 5000)
