import os
import subprocess
import sys

import pytest

from prefect_training.archive import extract, unarchive
from tests.archive.making import contents, pack, random_files, random_tree, snapshot, times, tool
from tests.support.processes import REPOSITORY

TARS = ["cygwin_gnu.tar", "minotaur_pax.tar", "compat_gzip_1.tgz", "compat_zstd_1.tar.zst"]
TARS += ["oldgnu_sparse.tar", "compat_tar_hardlink_1.tar"]
ZIPS = ["read_format_zip_mac_metadata.zip", "read_format_zip_zip64a.zip", "lorem-ipsum-deflate64.zip"]


def by_tar(archive, folder):
    folder.mkdir()
    tool("tar", "-xf", archive, "-C", folder)
    return folder


@pytest.mark.parametrize("name", TARS)
def test_real_tars_equal_gnu_tar(name, shared_data, tmp_path):
    archive = shared_data / "archives" / name
    ours = snapshot(unarchive(archive, tmp_path / "ours").path)
    assert ours
    assert ours == snapshot(by_tar(archive, tmp_path / "theirs"))


@pytest.mark.parametrize("name", ZIPS)
def test_real_zips_equal_unzip(name, shared_data, tmp_path):
    archive = shared_data / "archives" / name
    tool("unzip", archive, "-d", tmp_path / "theirs")
    assert contents(unarchive(archive, tmp_path / "ours").path) == contents(tmp_path / "theirs") != {}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("utf8-winzip-test.zip", {"Ölfässer.txt": 13, "€_for_Dollar.txt": 19, "ascii.txt": 5}),
        ("compat_zip_8.zip", {"arc/test": 14}),
    ],
)
def test_windows_zips_get_their_real_names(name, sizes, shared_data, tmp_path):
    unarchive(shared_data / "archives" / name, tmp_path)
    assert {path: len(data) for path, data in contents(tmp_path).items()} == sizes


@pytest.mark.parametrize(
    ("seed", "flags"),
    list(enumerate(["-Hgnu", "-Hpax", "-Holdgnu", "-Hpax -z", "-j", "-J", "--zstd", "-Hgnu -b512"])),
)
def test_random_trees_equal_gnu_tar(seed, flags, tmp_path):
    archive = tmp_path / "named-for-nothing"
    tool("tar", "-cf", archive, *flags.split(), "-C", random_tree(tmp_path / "tree", seed), ".")
    ours, theirs = unarchive(archive, tmp_path / "ours", workers=3).path, by_tar(archive, tmp_path / "theirs")
    assert snapshot(ours) == snapshot(theirs)
    assert times(ours) == times(theirs)


@pytest.mark.parametrize(("seed", "flags"), list(enumerate(["-0", "-6", "-fz", "-fd", "-X", "-Zbzip2"])))
def test_random_trees_equal_unzip(seed, flags, tmp_path):
    archive = tmp_path / "a.zip"
    tool("zip", "-ry", flags, archive, ".", cwd=random_tree(tmp_path / "tree", seed))
    tool("unzip", archive, "-d", tmp_path / "theirs")
    assert snapshot(unarchive(archive, tmp_path / "ours", workers=3).path) == snapshot(tmp_path / "theirs")


@pytest.mark.parametrize("compress", [[], ["-z"]])
@pytest.mark.parametrize("form", ["gnu", "0.0", "0.1", "1.0"])
@pytest.mark.parametrize("gap", [12_288, 100_000])
def test_sparse_files(form, gap, compress, tmp_path):
    with open(tmp_path / "holes", "wb") as file:
        for piece in range(60):
            file.seek(piece * gap + 5000)
            file.write(b"piece %d" % piece)
        file.truncate(61 * gap)
    (tmp_path / "after").write_text("after")
    flags = ["-Hgnu"] if form == "gnu" else ["-Hpax", f"--sparse-version={form}"]
    tool("tar", "-cSf", "a.tar", *flags, *compress, "holes", "after", cwd=tmp_path)
    assert (tmp_path / "a.tar").stat().st_size < 40 * gap
    expected = {"holes": (tmp_path / "holes").read_bytes(), "after": b"after"}
    assert contents(extract(tmp_path / "a.tar", tmp_path / "out").path) == expected


def test_a_member_appended_later_wins_and_a_file_named_twice_survives(tmp_path):
    (tmp_path / "a").write_text("first")
    os.link(tmp_path / "a", tmp_path / "b")
    tool("tar", "-cf", "x.tar", "a", "b", "a", cwd=tmp_path)
    (tmp_path / "a").write_text("again")
    tool("tar", "-rf", "x.tar", "a", cwd=tmp_path)
    assert contents(unarchive(tmp_path / "x.tar", tmp_path / "out").path) == {"a": b"again", "b": b"first"}


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_the_standard_library_is_enough(name, tmp_path):
    files = random_files(5, 100)
    command = [sys.executable, "-S", "-m", "prefect_training.archive", pack(tmp_path / name, files), "out"]
    subprocess.run(command, check=True, cwd=tmp_path, env={"PYTHONPATH": str(REPOSITORY / "src")})
    assert contents(tmp_path / "out") == files


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz", "zstd"])
def test_bsdtar_pads_what_it_writes_to_a_pipe(compression, tmp_path):
    files = random_files(5, 2000)
    source = extract(pack(tmp_path / "plain.tar", files), tmp_path / "source").path
    piped = tool("bsdtar", f"--{compression}", "-cf", "-", "-C", source, ".").stdout
    assert piped.endswith(bytes(100))
    (tmp_path / "piped").write_bytes(piped)
    assert contents(unarchive(tmp_path / "piped", tmp_path / "out").path) == files
