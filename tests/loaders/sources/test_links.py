"""Folders that are reached by several paths."""

import itertools

import pytest

import patchline
from tests.helpers import write_files


def ids(source):
    return [item.id for item in patchline.open_source(source)]


@pytest.mark.parametrize("pattern", ["", "**/*.jpg"])
def test_folders_that_link_to_each_other_are_listed_once(tmp_path, pattern):
    names = [f"{n}/a.jpg" for n in range(7)]
    write_files(tmp_path, dict.fromkeys(names, "x"))
    for here, there in itertools.permutations(range(7), 2):
        (tmp_path / f"{here}/to{there}").symlink_to(tmp_path / str(there))
    with pytest.warns(UserWarning, match="each is listed once"):
        assert ids(tmp_path / pattern) == names


def test_links_that_double_the_paths_at_each_level_end(tmp_path):
    names = [f"{n}/a.jpg" for n in range(30)]
    write_files(tmp_path, dict.fromkeys(names, "x"))
    for n, link in itertools.product(range(29), "xy"):
        (tmp_path / f"{n}/{link}").symlink_to(tmp_path / str(n + 1))
    with pytest.warns(UserWarning, match="each is listed once"):
        assert ids(tmp_path) == names


@pytest.mark.filterwarnings("error")
def test_two_links_to_one_folder_keep_their_ids_even_beside_a_simple_loop(tmp_path):
    write_files(tmp_path, {"real/a.jpg": "x"})
    for link in ("one", "two", "real/itself"):
        (tmp_path / link).symlink_to(tmp_path / "real")
    assert ids(tmp_path) == ["one/a.jpg", "real/a.jpg", "two/a.jpg"]
