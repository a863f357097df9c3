import errno
import os
import stat
import tarfile
import zipfile

import pytest

from prefect_training.archive import BadArchive, Limits, NoSpace, extract, safety, unarchive
from tests.archive.making import contents, entry, pack, random_files, symlink

ESCAPES = {
    "dots": [entry("../outside/new")],
    "inner dots": [entry("a/../../outside/new")],
    "through a link": [symlink("door", "../outside"), entry("door/new")],
    "link out": [symlink("door", "../outside")],
    "chain of links": [symlink("a", "."), symlink("b", "a/..")],
    "link by our own folder's name": [symlink("a", "../staging/x")],
    "hard link out": [entry("copy", tarfile.LNKTYPE, linkname="../outside/kept")],
    "hard link to a link": [symlink("d/up", ".."), entry("up", tarfile.LNKTYPE, linkname="d/up")],
}


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "kept").write_text("kept")
    yield folder
    assert contents(folder) == {"kept": b"kept"}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("case", ESCAPES)
def test_nothing_reaches_outside(case, name, tmp_path, outside):
    with pytest.raises(BadArchive, match="unsafe"):
        unarchive(pack(tmp_path / name, {"good": b"1"}, *ESCAPES[case]), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == [".unarchive"]


def test_an_absolute_link_is_refused(tmp_path, outside):
    with pytest.raises(BadArchive, match="outside the destination"):
        unarchive(pack(tmp_path / "a.tar", {}, symlink("door", str(outside))), tmp_path / "out")


def test_a_windows_zip_cannot_climb_with_backslashes(tmp_path, outside):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        info = zipfile.ZipInfo("..\\outside\\new")
        info.create_system = 0
        archive.writestr(info, b"")
    with pytest.raises(BadArchive, match="outside the destination"):
        unarchive(tmp_path / "a.zip", tmp_path / "out")


def test_an_absolute_name_lands_inside(tmp_path, outside):
    unarchive(pack(tmp_path / "a.tar", {f"{outside}/kept": b"new"}), tmp_path / "out")
    assert contents(tmp_path / "out") == {f"{outside}/kept"[1:]: b"new"}


def test_links_already_in_the_destination_are_not_written_through(tmp_path, outside):
    (out := tmp_path / "out").mkdir()
    (out / "door").symlink_to(outside)
    (out / "file").symlink_to(outside / "kept")
    result = unarchive(pack(tmp_path / "a.tar", {"door/kept": b"1", "file": b"2"}), out)
    assert contents(out) == {"door/kept": b"1", "file": b"2"}
    assert "Moved 2" in result.warnings[0]


def test_a_folder_swapped_for_a_link_is_not_cleaned_through(tmp_path):
    unarchive(pack(tmp_path / "a.tar", {"old/file": b"1"}), out := tmp_path / "out")
    (out / "old").rename(tmp_path / "moved")
    (out / "old").symlink_to(tmp_path / "moved")
    unarchive(pack(tmp_path / "a.tar", {"new": b"2"}), out)
    assert contents(tmp_path / "moved") == {"file": b"1"}


def test_devices_and_special_bits_are_not_restored(tmp_path):
    members = [entry("tool", mode=0o6755), entry("device", tarfile.CHRTYPE), entry("pipe", tarfile.FIFOTYPE)]
    result = unarchive(pack(tmp_path / "a.tar", {}, *members), out := tmp_path / "out")
    assert sorted(os.listdir(out)) == [".unarchive", "tool"]
    assert (out / "tool").stat().st_mode & (stat.S_ISUID | stat.S_ISGID | stat.S_IXUSR) == stat.S_IXUSR
    assert result.warnings == ("Left out 2 devices or pipes, such as 'device'.",)


def test_an_archive_cannot_bring_its_own_records(tmp_path):
    archive = pack(tmp_path / "a.tar", {"./.unarchive/lock": b"x", "data": b"1"})
    assert os.listdir(extract(archive, tmp_path / "out").path) == ["data"]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize(("limit", "value"), [("max_members", 10), ("max_bytes", 1000)])
def test_limits_refuse_and_can_be_raised(name, limit, value, tmp_path):
    archive = pack(tmp_path / name, {str(n): bytes(100) for n in range(10)})
    with pytest.raises(BadArchive, match=f"raise {limit}"):
        unarchive(archive, tmp_path / "out", limits=Limits(**{limit: value - 1}))
    assert unarchive(archive, tmp_path / "out", limits=Limits(**{limit: value})).files == 10


def test_a_bomb_is_refused_from_its_header(tmp_path):
    member, _ = entry("zeros", size=50 << 30)
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    with pytest.raises(BadArchive, match="raise max_ratio"):
        unarchive(tmp_path / "a.tar", tmp_path / "out")


def test_the_ratio_can_be_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(safety, "ALWAYS_ALLOWED", 1000)
    archive = pack(tmp_path / "a.tar.gz", {"zeros": bytes(2_000_000)})
    with pytest.raises(BadArchive, match="expands over 200 times"):
        unarchive(archive, tmp_path / "out")
    assert unarchive(archive, tmp_path / "out", limits=Limits(max_ratio=2000)).size == 2_000_000


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize(("blocks", "inodes", "words"), [(10, 999, "of space"), (9999, 5, "inodes")])
def test_free_space_is_checked(name, blocks, inodes, words, tmp_path, monkeypatch):
    archive = pack(tmp_path / name, random_files(50, 10_000))
    disk = os.statvfs_result((4096, 4096, 10**6, blocks, blocks, 10**6, inodes, inodes, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with pytest.raises(NoSpace, match=words):
        unarchive(archive, tmp_path / "out")


def test_a_near_miss_says_how_much_space_is_missing(tmp_path, monkeypatch):
    disk = os.statvfs_result((1000, 1000, 10**6, 21_000, 21_000, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with pytest.raises(NoSpace, match="Free at least 300 B more"):
        safety.Room(str(tmp_path), "out").check("a.tar", 21_000_300)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_disk_that_fills_is_a_clear_error_and_gets_its_space_back(code, tmp_path, monkeypatch):
    archive = pack(tmp_path / "a.tar", files := random_files(200, 100))
    room, write = iter(range(100)), os.write

    def write_until_full(fd, data):
        if next(room, None) is None:
            raise OSError(code, os.strerror(code))
        return write(fd, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        with pytest.raises(NoSpace, match="is full"):
            unarchive(archive, out := tmp_path / "out")
    assert not list(out.rglob("*.jpg"))
    assert contents(unarchive(archive, out).path) == files
