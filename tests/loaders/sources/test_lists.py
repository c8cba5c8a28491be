import fsspec
import pytest

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg, load_all, reasons, write_files

CLEAN = 'path,label,note\ncats/a 1.jpg,3,"red, small"\ndogs/é.jpg,10,007\n'
ROWS = {"cats/a 1.jpg": {"label": 3, "note": "red, small"}, "dogs/é.jpg": {"label": 10, "note": "007"}}


@pytest.fixture
def read(tmp_path, vit):
    write_files(tmp_path, dict.fromkeys(ROWS, jpeg()))

    def read_list(name, content, **options):
        source = patchline.open_source(write_files(tmp_path, {name: content}) / name, **options)
        _, metadata, loader = load_all(source, vit, backend="pillow")
        return metadata | reasons(loader)

    return read_list


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path,", " File Name , "),
        "Photos, December\n\n" + CLEAN,
        "Image\n" + CLEAN,
        "sep=;\npath;label;note\n./cats/a 1.jpg;3;red, small\ndogs/é.jpg;10;007",
        "path\tlabel\tnote\ncats/a 1.jpg\t3\tred, small\npath\tlabel\tnote\ndogs/é.jpg\t10\t007",
    ],
)
def test_tables_as_people_save_them(read, content):
    assert read("list.csv", content) == read("list.TSV", content) == read("list.txt", content) == ROWS


def test_json_lines(read):
    content = '\ufeff{"image": "cats\\\\a 1.jpg", "tags": ["x"]}\r\n\r\n{"image": "dogs/é.jpg", "score": 0.5}'
    assert list(read("list.jsonl", content).values()) == [{"tags": ["x"], "score": None}, {"tags": None, "score": 0.5}]


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
def test_bare_paths(read, name):
    assert read(name, '\ufeff"cats\\a 1.jpg"\r\n\r\n# dogs\r\n dogs/é.jpg \r\n') == {path: {} for path in ROWS}


def test_an_accent_finds_its_file_in_either_spelling(tmp_path, read):
    write_files(tmp_path, {"a\u0308.jpg": jpeg()})
    assert read("list.txt", "dogs/e\u0301.jpg\n\u00e4.jpg") == {"dogs/e\u0301.jpg": {}, "\u00e4.jpg": {}}


def test_a_title_over_bare_paths(read):
    assert list(read("list.txt", "My photos\n\ncats/a 1.jpg\n")) == ["cats/a 1.jpg"]


def test_named_columns_and_rows_that_give_no_image(read):
    rows = read("list.csv", "sku,shot\nA,cats/a 1.jpg\nB,\nC,absent.jpg\n", image_column="shot", id_column="sku")
    assert rows["A"] == {"shot": "cats/a 1.jpg"}
    assert rows["list.csv:3"].startswith("empty: line 3")
    assert rows["C"].startswith("not found")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.csv", CLEAN.encode("cp1252"), "line 3: the text is not utf-8"),
        ("list.csv", CLEAN.encode("utf-16-le").replace(b"\xe9", b"e"), "UTF-16 without"),
        ("list.csv", CLEAN.replace('"', ""), "line 2: 4 cells under 3"),
        ("list.csv", CLEAN.replace('small"', "small"), "line 2.*quotes"),
        ("list.csv", CLEAN.replace("note", "label"), r"\['label'\] appear twice"),
        ("list.csv", CLEAN.replace("path", "shot"), r"no header row.*source\.image_column"),
        ("list.csv", CLEAN + "cats\\a 1.jpg,1,x\n", "duplicate ids: 'cats/a 1.jpg'"),
        ("list.csv", "path,label\n", "lists no images"),
        ("list.jsonl", '{"path": "a.jpg"}\n{"path"\n', "line 2: not JSON"),
        ("list.jsonl", '{"shot": "a.jpg"}', r"source\.image_column"),
        ("list.xlsx", b"PK\3\4", "unpack or convert"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, name, content, message):
    with pytest.raises(PatchlineError, match=f"{name}.*{message}"):
        read(name, content)


def listed(folder, name, content):
    return {item.id: item.metadata for item in patchline.open_source(write_files(folder, {name: content}) / name)}


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (",path,kind\n1,1.jpg,image\n2,2.jpg,image", {"column_1": 1, "kind": "image"}),
        ("path\tcaption\n1.jpg\tdog, pet, image, stock\n2.jpg\ta, b, c/d", {"caption": "dog, pet, image, stock"}),
        ("path,tags\n1.jpg,dog|image|pet|stock\n2.jpg,cat", {"tags": "dog|image|pet|stock"}),
        ("File,export.csv,Author,me\npath,label\n1.jpg,3\n2.jpg,4", {"label": 3}),
    ],
)
def test_neither_a_title_nor_a_data_row_is_taken_for_the_header(tmp_path, content, first):
    rows = listed(tmp_path, "list.csv", content)
    assert (list(rows), rows["1.jpg"]) == (["1.jpg", "2.jpg"], first)


@pytest.mark.parametrize(
    "captions", [['"Summer day', "b", 'nails 5"', "d"], ['"Hi" she said', "b"], ["a", '"never closed', "c"]]
)
def test_quotes_in_a_tsv_that_quotes_nothing_are_text(tmp_path, captions):
    content = "path\tcaption\n" + "".join(f"{n}.jpg\t{caption}\n" for n, caption in enumerate(captions))
    assert [row["caption"] for row in listed(tmp_path, "list.tsv", content).values()] == captions


def test_a_quoted_caption_may_have_several_lines(tmp_path):
    rows = listed(tmp_path, "list.tsv", 'path\tcaption\n1.jpg\t"two\n""lines"""\n')
    assert rows == {"1.jpg": {"caption": 'two\n"lines"'}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.csv", "File,export\npath,label\n17,3", "line 1 and line 2 could each be the header"),
        ("list.csv", "1.jpg,image\n2.jpg,image", "no header row"),
        ("list.csv", "http://127.0.0.1/1,image\nhttp://127.0.0.1/2,video", "no header row"),
        ("list.csv", 'path,note\n1.jpg,"Summer\n2.jpg,5"\n', "line 2: a quote opens here"),
        *(("list.jsonl", '{"a": ' + "[" * n + "]" * n + "}", "line 1.*more than 32 deep") for n in (32, 5000)),
    ],
    ids=range(6),
)
def test_doubts_and_limits_are_named(tmp_path, name, content, message):
    with pytest.raises(PatchlineError, match=message):
        listed(tmp_path, name, content)


def test_commas_in_a_plain_list_of_urls_make_no_table(tmp_path):
    urls = ["http://127.0.0.1/1?as=thumb,image", "http://127.0.0.1/2?as=thumb,small"]
    assert list(listed(tmp_path, "list.txt", "\n".join(urls))) == urls


@pytest.mark.parametrize("name", ["list.txt", "list.tsv"])
def test_commas_under_a_lone_column_name_are_text(tmp_path, name):
    paths = ["http://127.0.0.1/w_200,h_100/a.jpg", "Paris, 2019.jpg"]
    assert list(listed(tmp_path, name, "\n".join(["url", *paths]))) == paths


def test_dead_paths_at_the_top_are_not_a_title(read):
    rows = read("list.txt", "My photos\ngone.jpg?w=200\ngone/17\ncats/a 1.jpg\n")
    assert set(rows) == {"gone.jpg?w=200", "gone/17", "cats/a 1.jpg"}
    assert rows["gone/17"].startswith("not found")


def test_a_list_in_a_store_reaches_the_folders_above_it(tmp_path):
    store = fsspec.filesystem("memory")
    store.pipe({f"/{tmp_path.name}/images/a.jpg": jpeg(), f"/{tmp_path.name}/lists/train/l.txt": b"../../images/a.jpg"})
    (sample,) = patchline.open_source(f"memory://{tmp_path.name}/lists/train/l.txt")
    assert (sample.id, sample.image.read(2**20)) == ("../../images/a.jpg", jpeg())
