"""Archives that were split into parts."""

import hashlib
import re

import pytest

from prefect_training.archive import BadArchive, extract, unarchive
from prefect_training.archive.formats import is_archive
from tests.archive.making import contents, pack, random_files

FILES = random_files(12, 5000)
SPLITS = [
    ("data.tar.gz", ".aa .ab .ac"),
    ("data.tar.gz", "aa ab ac"),
    ("data.tar", ".part-aa .part-ab .part-ac"),
    ("data.tar.zst", ".00 .01 .02"),
    ("data.tgz", ".part0 .part1 .part2"),
    ("data.zip", ".000 .001 .002"),
]


def split(folder, name, suffixes):
    folder.mkdir()
    data = pack(folder / name, FILES).read_bytes()
    (folder / name).unlink()
    size = len(data.rstrip(b"\0")) // len(suffixes) + 1
    for n, suffix in enumerate(suffixes):
        end = None if suffix == suffixes[-1] else (n + 1) * size
        (folder / f"{name}{suffix}").write_bytes(data[n * size : end])
    return [folder / f"{name}{suffix}" for suffix in suffixes]


@pytest.mark.parametrize(("name", "suffixes"), [*SPLITS, ("data.zip", ".001 .002 .003")])
def test_one_part_all_parts_or_their_folder_give_the_whole(name, suffixes, tmp_path):
    parts = split(tmp_path / "in", name, suffixes.split())
    for stray in (".sig", ".sh", ".md5", ".2024"):
        (tmp_path / "in" / f"{name}{stray}").write_text("not a part")
    for n, given in enumerate([parts[0], parts[::-1], tmp_path / "in"]):
        assert contents(unarchive(given, tmp_path / f"out{n}").path) == FILES
        assert unarchive(given, tmp_path / f"out{n}").action == "unchanged"
    assert contents(extract(parts[1], tmp_path / "new").path) == FILES
    assert is_archive(str(parts[0]))
    assert all(part.exists() for part in parts)


@pytest.mark.parametrize(("name", "suffixes"), SPLITS)
@pytest.mark.parametrize("lost", [(0,), (1,), (2,), (1, 2)])
def test_a_missing_part_is_named(name, suffixes, lost, tmp_path):
    parts = split(tmp_path / "in", name, suffixes.split())
    for n in lost:
        parts[n].unlink()
    with pytest.raises(BadArchive, match=re.escape(str(parts[lost[0]]))):
        unarchive(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    "suffixes",
    [[f".part{n}" for n in range(1, 13)], [f".{a}{b}" for a in "ab" for b in "abcdefghijklmnopqrstuvwxyz"]],
)
def test_many_parts_keep_their_order_and_have_the_checksum_of_the_whole(suffixes, tmp_path):
    parts = split(tmp_path / "in", "data.tar.gz", suffixes)
    digest = hashlib.sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()
    assert contents(unarchive(parts[0], tmp_path / "out", sha256={"data.tar.gz": digest}).path) == FILES


def test_a_second_download_is_no_part_and_joined_parts_are_left_alone(tmp_path):
    split(tmp_path / "in", "data.tar", [".aa", ".ab"])
    whole = pack(tmp_path / "in/data.tar", {"whole": b"1"})
    for name in ("data.tar.1", "data.tar.2"):
        (tmp_path / "in" / name).write_bytes(whole.read_bytes())
    for n, given in enumerate(["in", "in/data.tar.1"]):
        assert contents(unarchive(tmp_path / given, tmp_path / f"out{n}").path) == {"whole": b"1"}


@pytest.mark.parametrize("name", ["xaa", "data_part_aa", "data.part1.tar.gz", "data.tar.gz.1"])
def test_a_cut_archive_with_an_odd_name_may_be_a_part(name, tmp_path):
    first = split(tmp_path / "in", "data.tar.gz", [".aa", ".ab"])[0].rename(tmp_path / name)
    with pytest.raises(BadArchive, match=r"is cut short.* join the parts with `cat`"):
        unarchive(first, tmp_path / "out")
