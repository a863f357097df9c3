"""A repeat on very many files looks at few of them, and still notices a purge."""

import os
import shutil

import pytest

from prefect_training.archive import Limits, glance, records, unarchive
from prefect_training.archive.command import main
from prefect_training.coco.job import DataRequest
from tests.archive.making import contents, pack

FILES = {
    **{f"images/{n}.jpg": b"%d" % n for n in range(300)},
    **{f"labels/{n}.json": b"{}" for n in range(5)},
    "images/film": bytes(glance.SMALL),
}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setattr(glance, "FEWEST_ENTRIES", 200)
    return pack(tmp_path / "a.tar", FILES)


@pytest.fixture
def out(archive, tmp_path):
    return unarchive(archive, tmp_path / "out").path


@pytest.fixture
def looks(monkeypatch):
    """How many paths each look covered."""
    counts, look = [], records.find_damage
    monkeypatch.setattr(
        records, "find_damage", lambda root, paths: counts.append(len(paths)) or look(root, paths)
    )
    return counts


@pytest.fixture
def unsampled(out):
    (record,) = (out / ".unarchive").glob("*.json")
    return out / min(FILES.keys() - glance.read_glance(str(out), str(record)).sample.entries.keys())


def purge_and_hide_it(file):
    before = file.parent.stat()
    while file.parent.stat().st_ctime_ns == before.st_ctime_ns:
        file.unlink(missing_ok=True)
        os.utime(file.parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    file.with_name("new").write_bytes(b"other")
    file.with_name("new").replace(file)


DAMAGE = {
    "purged": os.unlink,
    "purged, with the folder's time put back": purge_and_hide_it,
    "replaced": replace,
    "renamed": lambda file: file.rename(file.parents[2] / "elsewhere"),
    "folder gone": lambda file: shutil.rmtree(file.parent),
    "all emptied": lambda file: [os.truncate(path, 0) for path in file.parent.glob("*.jpg")],
    "a large file cut": lambda file: os.truncate(file.with_name("film"), 5),
    "cut in a small folder": lambda file: os.truncate(file.parents[1] / "labels/3.json", 0),
}


def test_the_first_repeat_is_quick_and_gives_the_whole_counts(archive, out, looks):
    assert unarchive(archive, out)[1:4] == (len(FILES), sum(map(len, FILES.values())), "unchanged")
    assert looks == [2 + 5 + 1 + 300 // glance.ONE_IN]


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_is_mended(how, archive, out, unsampled, looks):
    DAMAGE[how](unsampled)
    assert (unarchive(archive, out).action, contents(out)) == ("mended", FILES)
    assert unarchive(archive, out).action == "unchanged"
    assert looks[-1] < 20


@pytest.mark.parametrize("caller", ["command", "task"])
def test_one_small_file_cut_where_it_lies_needs_a_recheck(caller, archive, out, unsampled):
    os.truncate(unsampled, 0)
    assert unarchive(archive, out).action == "unchanged"
    if caller == "command":
        main([str(archive), str(out), "--recheck"])
    else:
        DataRequest([str(archive)], [], str(out), None, Limits()).answer(lambda _: None)
    assert contents(out) == FILES


def test_a_purge_just_before_the_glance_is_written(archive, tmp_path, monkeypatch):
    def purge_first(folder, settled=glance.settled_stamp):
        (tmp_path / "out/images/7.jpg").unlink()
        return settled(folder)

    with monkeypatch.context() as patch:
        patch.setattr(glance, "settled_stamp", purge_first)
        out = unarchive(archive, tmp_path / "out").path
    assert (unarchive(archive, out).action, contents(out)) == ("mended", FILES)


def test_a_purge_within_one_tick_of_a_coarse_clock(archive, tmp_path, monkeypatch):
    exact, started = glance.stamp, archive.stat().st_mtime_ns
    monkeypatch.setattr(glance, "TICK", 3600 * 10**9)
    monkeypatch.setattr(glance, "stamp", lambda path: [min(time, started) for time in exact(path)])
    out = unarchive(archive, tmp_path / "out").path
    (out / "images/7.jpg").unlink()
    assert (unarchive(archive, out).action, contents(out)) == ("mended", FILES)


@pytest.mark.parametrize("change", ["a file of the user's", "no glance", "a spoilt glance"])
def test_one_whole_look_makes_repeats_quick_again(change, archive, out, looks):
    (saved,) = (out / ".unarchive").glob("*.glance")
    if change == "no glance":
        saved.unlink()
    else:
        (saved if change == "a spoilt glance" else out / "images/cache").write_text("[")
    assert [unarchive(archive, out).action for _ in range(2)] == ["unchanged"] * 2
    assert looks[0] > 300 > 20 > looks[1]


def test_a_changed_archive_or_a_lost_record_is_noticed(archive, out):
    next((out / ".unarchive").glob("*.json")).unlink()
    assert unarchive(archive, out).action == "unpacked"
    assert contents(unarchive(pack(archive, {"new": b"1"}), out).path) == {"new": b"1"}
