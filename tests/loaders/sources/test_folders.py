import os
import random
import re

import pytest

import patchline
from patchline import PatchlineError, Reject, Sample
from patchline.loaders.probe import compiled
from patchline.loaders.sources.listing import Listing
from tests.helpers import encode, jpeg, load_all, picture, reasons, write_files


def ids(source):
    return [item.id for item in patchline.open_source(source)]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["a/img10.jpg", "a/img2.JPG", "a/deep/er/x.JpEg", "b/img2.jpg", "b/y.png"]
    return write_files(tmp_path, dict.fromkeys(names, jpeg()) | {"b/y.txt": "a caption"})


def test_a_folder_is_recursive_and_in_natural_order(tree):
    assert ids(tree / "a") == ids("a/") == ids(["a"]) == ["deep/er/x.JpEg", "img2.JPG", "img10.jpg"]


def test_the_bytes_decide_and_non_images_are_counted(tmp_path, vit):
    images = {
        "really-png.jpg": encode(picture(), "PNG"),
        "no-extension": jpeg(),
        "photo.dat": jpeg(),
        ".hidden.jpg": jpeg(),
    }
    others = {
        "._x.jpg": b"\0\5\x16\7",
        ".DS_Store": b"\0\0\0\1Bud1",
        "BMW.txt": "BMW 3" * 9,
        ".thumbnails/a.jpg": jpeg(),
    }
    os.mkfifo(tmp_path / "pipe")
    pixels, _, loader = load_all(write_files(tmp_path, images | others), vit)
    assert (set(pixels), loader.skipped, loader.rejects) == (set(images), 5, [])


def test_awkward_names(tmp_path, vit):
    names = ["a b.jpg", "café 猫.jpg", os.fsdecode(b"caf\xe9.jpg"), "[1]*{a,b}.jpg", "zip::x.jpg", "-\n.jpg"]
    folder = write_files(tmp_path / "photos [2026]", dict.fromkeys(names, jpeg()))
    assert set(load_all(folder, vit)[0]) == {*names[:2], "caf\\xe9.jpg", *names[3:]}
    assert len(load_all([folder / name for name in names], vit)[0]) == len(names)


def test_links_are_followed_and_loops_end(tree, vit):
    (tree / "b/up").symlink_to(tree / "b")
    (tree / "b/other").symlink_to(tree / "a/deep")
    (tree / "b/self.jpg").symlink_to("self.jpg")
    pixels, _, loader = load_all("b", vit)
    assert (list(pixels), list(reasons(loader))) == (["img2.jpg", "other/er/x.JpEg", "y.png"], ["self.jpg"])
    assert ids("b/**/*.png") == ["y.png"]


def test_an_unreadable_file_or_folder_is_a_reject(tree, vit, monkeypatch):
    def denying(function, ending):
        def call(path, *arguments, **options):
            if str(path).endswith(ending):
                raise PermissionError(13, "Permission denied")
            return function(path, *arguments, **options)

        return call

    monkeypatch.setattr(os, "scandir", denying(os.scandir, "deep/"))  # File modes do not stop root.
    monkeypatch.setattr(os, "open", denying(os.open, "img10.jpg"))
    monkeypatch.setattr(compiled.extension, "read_files", lambda paths, *_: b"\xff" * 8 * len(paths))  # all unread
    assert reasons(load_all("a", vit)[2]) == dict.fromkeys(["img10.jpg", "deep/"], "unreadable: Permission denied")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("*/*.jpg", ["a/img10.jpg", "b/img2.jpg"]),
        ("a/**/*.J*", ["deep/er/x.JpEg", "img2.JPG"]),
        ("b/*", ["img2.jpg", "y.png"]),
        ("a/d*", ["deep/er/x.JpEg"]),
        ("{a/deep,b}", ["a/deep/er/x.JpEg", "b/img2.jpg", "b/y.png"]),
        (["./b/", "a/*.jpg"], ["b/img2.jpg", "b/y.png", "a/img10.jpg"]),
        (["b/y.png", b"bytes", Sample("mine", b"")], ["b/y.png", "1", "mine"]),
    ],
)
def test_globs_and_lists(tree, source, expected):
    assert ids(source) == expected


def test_a_source_of_ones_own(tree, vit):
    class Mine:
        def __iter__(self):
            yield Sample("one", jpeg(), {"label": 3})
            yield Reject("two", "withdrawn")
            yield Sample("three", tree / "b/y.png")

    _, metadata, loader = load_all(Mine(), vit)
    assert (metadata, reasons(loader)) == ({"one": {"label": 3}, "three": {}}, {"two": "withdrawn"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("phtos", "phtos does not exist"),
        ("", "does not exist"),
        ("*.gif", "matches no file"),
        ("{a,c}", "c does not exist"),
        ("b/*.txt/x", "matches no file"),
        (["b", "b/y.png"], "duplicate ids: 'b/y.png'"),
        (iter([Sample("x", b""), Sample("x", b"")]), "duplicate ids: 'x'"),
        ([], "empty list"),
        ([3], "entry 0"),
        (b"bytes", "not a bytes"),
        ("nope://x", "check the scheme"),
    ],
)
def test_mistakes(tree, source, message):
    with pytest.raises(PatchlineError, match=message):
        ids(source)


@pytest.mark.parametrize("seed", range(10))
def test_the_natural_order_is_the_one_that_saved_states_rely_on(seed):
    generator = random.Random(seed)
    pieces = ["0", "1", "01", "10", "9" * 25, "a", "B", "-", ".", "/", "é", "\u0663", "\udce9", "\0", "\U0001f600"]
    names = dict.fromkeys("".join(generator.choices(pieces, k=generator.randint(1, 4))) for _ in range(200))
    expected = sorted(names, key=lambda name: (re.sub("[0-9]+", lambda run: run[0].zfill(24), name), name))
    assert Listing("", names).names() == expected


def test_tga_ico_and_dds_files_are_inputs_unless_a_state_was_saved_without_them(tmp_path, vit):
    options = {"batch_size": 2, "shuffle": True, "device": "cpu", "backend": "pillow"}
    batches = iter(
        before := patchline.Loader(write_files(tmp_path, {f"{n}.jpg": jpeg(n) for n in range(6)}), vit, **options)
    )
    next(batches)
    state, rest = before.state_dict(), [batch.ids for batch in batches]

    write_files(tmp_path, {f"3.{kind.lower()}": encode(picture(0, (32, 32)), kind) for kind in ("TGA", "ICO", "DDS")})
    assert len(load_all(tmp_path, vit, strict=True)[0]) == 9
    resumed = patchline.Loader(tmp_path, vit, **options)
    with pytest.warns(UserWarning, match="skips them"):
        resumed.load_state_dict(state)
    assert (resumed.state_dict(), [batch.ids for batch in resumed], resumed.skipped) == (state, rest, 3)
