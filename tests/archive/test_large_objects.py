"""Objects that come from S3 in ranges, as data and as models."""

import base64
import io
import os
import random
import subprocess
import sys
import tarfile
import threading
import zlib
from types import SimpleNamespace

import pytest

from prefect_training import InvalidInput, Model, TransientError
from prefect_training.archive import downloads, unarchive
from prefect_training.archive.mirror import mirror
from prefect_training.archive.naming import short_hash
from prefect_training.archive.read_ahead import PIECE_BYTES, RANGE_BYTES, ReadAhead
from prefect_training.sagemaker import aws, download, settings
from prefect_training.training import model
from tests.support.processes import REPOSITORY, eventually
from tests.support.ranged_s3 import PIECE, etag, ranged_s3

URI = "s3://bucket/model.tar"
WEIGHTS = random.Random(0).randbytes(3 * RANGE_BYTES + 12345)
STARTS = [n * RANGE_BYTES for n in range(4)]


def as_data(folder):
    return unarchive(URI, folder).path


def as_model(folder):
    block = settings.Settings(role_arn="arn:aws:iam::123456789012:role/x", output_uri="s3://bucket")
    cloud = aws.Aws(block, aws.new_session())
    wanted = Model(path=folder, job_id="best", location=URI, params={}, metrics={})
    return model.download(wanted, lambda location, draft: download.fetch(cloud, location, draft)).path


def put(s3, weights):
    with tarfile.open(s3.folder / "new", "w") as tar:
        (member := tarfile.TarInfo("weights")).size = len(weights)
        tar.addfile(member, io.BytesIO(weights))
    return (s3.folder / "new").replace(s3.folder / "model.tar")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    with ranged_s3(tmp_path / "bucket") as s3:
        monkeypatch.setattr(downloads, "PAUSES", (0, 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        put(s3, WEIGHTS)
        yield s3


@pytest.fixture
def out(tmp_path):
    return tmp_path / "home/out"


def large_files(out):
    return [path for path in out.parent.rglob("*") if path.is_file() and path.stat().st_size >= PIECE]


def assert_holds_only(out, weights):
    assert large_files(out) == [out / "weights"]
    assert zlib.crc32((out / "weights").read_bytes()) == zlib.crc32(weights)
    assert os.listdir(out.parent) == ["out"]


both = pytest.mark.parametrize("get", [as_data, as_model])


@both
def test_all_ranges_are_on_their_way_at_once(s3, out, get):
    together = threading.Barrier(len(STARTS), timeout=60)
    s3.breaks_at = lambda offset: offset in STARTS and together.wait() < 0
    get(out)
    assert_holds_only(out, WEIGHTS)
    assert sorted(s3.starts) == STARTS


@both
@pytest.mark.parametrize("streams", [2, 16])
def test_a_dropped_connection_costs_only_the_rest_of_its_range(s3, out, get, streams, monkeypatch):
    monkeypatch.setattr(downloads.Download, "streams", streams)
    monkeypatch.setattr("prefect_training.archive.mirror.STREAMS", streams)
    drops = [3 * PIECE, 5 * PIECE, 2 * RANGE_BYTES + PIECE]
    left = set(drops)
    s3.breaks_at = lambda offset: offset in left and not left.remove(offset)
    get(out)
    assert_holds_only(out, WEIGHTS)
    assert sorted(s3.starts) == sorted(STARTS + drops)


@both
@pytest.mark.parametrize("replaced", [False, True])
def test_a_later_call_carries_on_after_an_outage_unless_the_object_changed(s3, out, get, replaced):
    s3.breaks_at = lambda offset: offset == 10 * PIECE
    with pytest.raises(TransientError, match=URI):
        get(out)
    assert [path.stat().st_size for path in large_files(out)] == [10 * PIECE]
    s3.breaks_at, s3.starts = lambda offset: False, []
    if replaced:
        put(s3, WEIGHTS[::-1])
    get(out)
    assert_holds_only(out, WEIGHTS[::-1] if replaced else WEIGHTS)
    assert min(s3.starts) == (0 if replaced else 10 * PIECE)


@both
def test_a_killed_download_carries_on(s3, out, get):
    killed = threading.Event()
    s3.breaks_at = lambda offset: offset == 10 * PIECE and not killed.is_set() and killed.wait()
    code = f"import pathlib, {__name__} as here; here.{get.__name__}(pathlib.Path({str(out)!r}))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=REPOSITORY) as process:
        try:
            eventually(lambda: [path.stat().st_size for path in large_files(out)] == [10 * PIECE])
        finally:
            process.kill()
    killed.set()
    s3.starts = []
    get(out)
    assert_holds_only(out, WEIGHTS)
    assert min(s3.starts) == 10 * PIECE


@both
def test_an_object_that_is_replaced_midway_is_not_mixed_with_the_new_one(s3, out, get):
    s3.breaks_at = lambda offset: offset == PIECE and put(s3, WEIGHTS[::-1])
    with pytest.raises(TransientError, match="replaced during its download"):
        get(out)
    s3.breaks_at = lambda offset: False
    get(out)
    assert_holds_only(out, WEIGHTS[::-1])


def test_what_the_first_release_had_downloaded_is_kept(s3, tmp_path):
    stored = s3.folder / "model.tar"
    version = [stored.stat().st_size, etag(stored.stat())]
    (tmp_path / f"{short_hash(URI)}-{short_hash(version)}.part").write_bytes(stored.read_bytes()[:1234567])
    with open(downloads.s3_object(URI, None).fetch(str(tmp_path), lambda progress: None), "rb") as file:
        assert zlib.crc32(file.read()) == zlib.crc32(stored.read_bytes())
    assert sorted(s3.starts) == [1234567 + start for start in STARTS[:3]]


def with_crc32(s3, content, suffix=""):
    text = base64.b64encode(zlib.crc32(content).to_bytes(4)).decode()
    s3.checksums["model.tar"] = {"x-amz-checksum-crc32": text + suffix}


@both
@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[:PIECE]], ids=["ranges", "one piece"])
def test_the_objects_checksum_is_compared(s3, out, get, weights):
    stored = put(s3, weights)
    with_crc32(s3, b"something else")
    with pytest.raises(TransientError, match="checksum differs"):
        get(out)
    assert not large_files(out)
    with_crc32(s3, stored.read_bytes())
    get(out)
    assert_holds_only(out, weights)


def test_a_checksum_of_an_uploads_parts_is_not_taken_for_the_wholes(s3, out):
    with_crc32(s3, b"the checksums of the parts", "-2")
    as_data(out)
    assert_holds_only(out, WEIGHTS)


def test_a_server_that_ignores_ranges_is_refused(s3, out):
    s3.takes_ranges = False
    with pytest.raises(InvalidInput, match="ignores byte ranges"):
        as_data(out)


def test_the_files_of_a_prefix_share_the_connections(s3, out, monkeypatch):
    (s3.folder / "all").mkdir()
    for name in "abcd":
        (s3.folder / "all" / name).write_bytes(name.encode() + WEIGHTS[:RANGE_BYTES])
    streams = []
    monkeypatch.setattr(ReadAhead, "close", lambda self: streams.append(self.get.__self__.streams))
    mirror("s3://bucket/all/", str(out), lambda progress: None)
    assert all((out / name).read_bytes() == name.encode() + WEIGHTS[:RANGE_BYTES] for name in "abcd")
    assert streams == [downloads.STREAMS // 4] * 4


def test_no_range_is_begun_until_an_earlier_one_has_been_read():
    begun = []

    def get(start, end):
        begun.append(start)
        return SimpleNamespace(read=io.BytesIO(bytes(end - start)).read, close=lambda: None)

    threads = set(threading.enumerate())
    stream = ReadAhead(get, 0, 1000 * RANGE_BYTES, 3)
    for ranges in (3, 4):
        eventually(lambda: set(threading.enumerate()) <= threads)
        assert sorted(begun) == STARTS[:ranges]
        for _ in range(RANGE_BYTES // PIECE_BYTES + 1):
            stream.read(PIECE)
    stream.close()
