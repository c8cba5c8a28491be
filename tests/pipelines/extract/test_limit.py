import itertools

import pytest

from patchline import Sample
from tests.helpers import jpeg, parquet_of, tar_of, write_files
from tests.outputs import assert_same, embed, photos, snapshot, stored

FILES = photos(15, bad_every=7)
THIRDS = [dict(list(FILES.items())[start : start + 5]) for start in (0, 5, 10)]
SOURCES = {
    "folder": FILES,
    "tar": {f"{n}.tar": tar_of(files) for n, files in enumerate(THIRDS)},
    "parquet": {f"{n}.parquet": parquet_of(list(files.values())) for n, files in enumerate(THIRDS)},
}


@pytest.mark.parametrize("kind", [*SOURCES, "stream"])
def test_rising_limits_end_in_the_whole_output_and_nothing_is_done_twice(tmp_path, tiny_vit, kind):
    def source():
        return itertools.starmap(Sample, FILES.items()) if kind == "stream" else tmp_path / "in"

    write_files(tmp_path / "in", SOURCES.get(kind, {}))
    whole = embed(source(), tmp_path / "whole", tiny_vit)
    in_order = sorted([*stored(tmp_path / "whole")[0].index, *(reject.id for reject in whole.rejects)])
    written = 0
    for limit in (3, 4, 5, 12):
        report = embed(source(), tmp_path / "out", tiny_vit, {"run.limit": limit})
        rows, rejects = stored(tmp_path / "out")
        assert sorted([*rows.index, *rejects.index]) == in_order[:limit]
        assert (report.finished, report.stopped_at_limit, report.changed, report.removed) == (False, True, [], [])
        written += report.written
    before = snapshot(tmp_path / "out")
    for limit in (12, 2):
        embed(source(), tmp_path / "out", tiny_vit, {"run.limit": limit})
        assert snapshot(tmp_path / "out") == before
    report = embed(source(), tmp_path / "out", tiny_vit)
    assert (report.finished, report.stopped_at_limit, written + report.written) == (True, False, whole.embedded)
    assert_same(tmp_path / "out", tmp_path / "whole")


def test_a_refresh_after_a_first_try_redoes_only_what_has_changed(tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", photos(10))
    embed(source, tmp_path / "out", tiny_vit, {"run.limit": 6})
    write_files(source, {"002.jpg": jpeg(99), "008.jpg": jpeg(98)})
    report = embed(source, tmp_path / "out", tiny_vit, refresh=True)
    assert (report.finished, report.written, report.changed, report.removed) == (True, 5, ["002.jpg"], [])
    embed(source, tmp_path / "whole", tiny_vit)
    assert_same(tmp_path / "out", tmp_path / "whole")


def test_shards_divide_the_limit(tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", FILES)
    totals = [embed(source, tmp_path / "out", tiny_vit, {"run.limit": 11, "run.shard": f"{i}/2"}) for i in (1, 0, 1)]
    assert [report.inputs for report in totals] == [5, 11, 11]
    assert [report.stopped_at_limit for report in totals] == [False, True, True]


def test_shards_are_at_the_limit_even_if_one_has_nothing_to_do(tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", FILES)
    one_unit = {"output.rows_per_part": 100, "run.limit": 10}
    reports = [embed(source, tmp_path / "out", tiny_vit, one_unit | {"run.shard": f"{i}/2"}) for i in (0, 1)]
    assert [(report.inputs, report.stopped_at_limit) for report in reports] == [(5, True), (5, True)]


def test_an_endless_stream_is_read_only_up_to_the_limit(tmp_path, tiny_vit):
    numbers, calls = itertools.count(), []
    stream = (Sample(str(n), jpeg()) for n in numbers)
    report = embed(stream, tmp_path, tiny_vit, {"run.limit": 7}, progress=lambda *call: calls.append(call))
    assert (report.embedded, next(numbers), calls[-1]) == (7, 7, (7, 7))
