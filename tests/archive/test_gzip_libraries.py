"""Whichever library inflates, the files and the refusals are the same."""

import gzip
import struct
import subprocess
import sys
import zlib

import pytest

from prefect_training.archive import BadArchive, Limits, extract, gzips
from tests.archive.making import contents, pack, random_files

# Members that lie within a piece, across two, and across many; more than one of rapidgzip's chunks.
FILES = {**random_files(12, 300_000), "large": bytes(range(256)) * 20_000, "last": b"1"}
LIBRARIES = ["rapidgzip", "zlib_ng.gzip_ng", "isal.igzip", "gzip"]


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    """A machine with many cores, where this is the best that is installed."""
    pytest.importorskip(request.param)
    for better in LIBRARIES[: LIBRARIES.index(request.param)]:
        monkeypatch.setitem(sys.modules, better, None)
    monkeypatch.setattr(gzips, "default_workers", lambda: 8)
    monkeypatch.setattr(gzips, "SMALLEST_SHARED", 0)
    return request.param


@pytest.fixture(scope="module")
def tar(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("tar") / "a.tar", FILES).read_bytes()


@pytest.fixture(scope="module")
def stored(tar):
    return gzip.compress(tar, 0)


def unpacked(data, folder, **options):
    (folder / "a.tar.gz").write_bytes(data)
    return contents(extract(folder / "a.tar.gz", folder / "out", **options).path)


def changed(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


def test_the_best_library_reads_a_sound_stream_alone(library, tar, stored, tmp_path):
    (tmp_path / "a.gz").write_bytes(stored)
    with open(tmp_path / "a.gz", "rb") as file:
        stream = gzips.open_gzip(file)
        assert b"".join(iter(lambda: stream.read(1 << 20), b"")) == tar
        assert file.tell() == len(stored)
    assert stream.serial is None if library == "rapidgzip" else type(stream).__module__ == library


def test_few_cores_or_a_small_file_are_not_worth_sharing(stored, tmp_path, monkeypatch):
    (tmp_path / "a.gz").write_bytes(stored)
    for cores, smallest in ((2, 0), (16, len(stored) + 1)):
        monkeypatch.setattr(gzips, "default_workers", lambda cores=cores: cores)
        monkeypatch.setattr(gzips, "SMALLEST_SHARED", smallest)
        with open(tmp_path / "a.gz", "rb") as file:
            assert type(gzips.open_gzip(file)).__module__ == "zlib_ng.gzip_ng"


@pytest.mark.parametrize("between", [b"", gzip.compress(b""), bytes(100)], ids=["plain", "empty", "zeros"])
def test_several_members_and_padding(library, between, tar, tmp_path):
    members = [gzip.compress(part, 1) + between for part in (tar[:100], tar[100:-3000], tar[-3000:])]
    assert unpacked(b"".join(members), tmp_path) == FILES


def test_a_cut_stream_is_refused_even_if_the_tar_in_it_is_whole(library, tar, stored, tmp_path):
    deflater = zlib.compressobj(1, wbits=31)
    between_blocks = deflater.compress(tar) + deflater.flush(zlib.Z_SYNC_FLUSH)
    after_a_stored_block = between_blocks + struct.pack("<BHH", 0, 512, 512 ^ 0xFFFF) + bytes(512)
    cuts = [stored[:end] for end in (10, 1000, len(stored) // 2, -9, -8, -1)]
    for data in (*cuts, between_blocks, after_a_stored_block, stored + stored[:5], stored + stored[:10]):
        with pytest.raises(BadArchive, match="is cut short"):
            unpacked(data, tmp_path)


def test_a_changed_byte_is_refused_in_any_member(library, tar, stored, tmp_path):
    first, second = gzip.compress(tar[:-5000], 0), gzip.compress(tar[-5000:])
    in_content, in_crc, in_length = (changed(stored, at) for at in (-100_000, -6, -2))
    for data in (in_content, in_crc, in_length, changed(first, -100_000) + second, stored + b"other bytes"):
        with pytest.raises(BadArchive, match="is damaged"):
            unpacked(data, tmp_path)
    assert not (tmp_path / "out").exists()


def test_the_limits_hold(library, stored, tmp_path):
    with pytest.raises(BadArchive, match="raise max_bytes"):
        unpacked(stored, tmp_path, limits=Limits(max_bytes=3_000_000))


MANY_CORES = """
import resource, sys
from prefect_training.archive import gzips
from prefect_training.cli import main
gzips.default_workers, gzips.SMALLEST_SHARED = lambda: 16, 0
if sys.argv[1] == "capped":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
main(["unarchive", "a.tar.gz", "out", "--max-bytes", "1"])
"""


@pytest.mark.parametrize("memory", ["free", "capped"])
def test_a_refusal_with_rapidgzip_at_hand_is_no_crash(memory, stored, tmp_path):
    pytest.importorskip("rapidgzip")
    (tmp_path / "a.tar.gz").write_bytes(stored * 8)
    done = subprocess.run([sys.executable, "-c", MANY_CORES, memory], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"raise max_bytes" in done.stderr) == (2, True)
