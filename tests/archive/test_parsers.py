"""Our header parsers against the standard library's, and against damage."""

import gzip
import io
import os
import random
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from prefect_training.archive import BadArchive, Limits, extract, unarchive
from prefect_training.archive.members import FILE, FOLDER, HARD_LINK, SPECIAL, SYMLINK
from prefect_training.archive.tar_headers import Headers
from prefect_training.archive.zips import Zip
from tests.archive.making import contents, pack, random_files, tool

FORMATS = ["a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst", "a.zip"]
KINDS = {b"0": FILE, b"5": FOLDER, b"2": SYMLINK, b"1": HARD_LINK, b"6": SPECIAL}
parts = st.builds(lambda text, n: text * n, st.text("ab =\né€字", min_size=1, max_size=6), st.integers(1, 20))
names = st.lists(parts, min_size=1, max_size=4).map("/".join)
mtimes = st.integers(-(2**33), 2**40) | st.integers(0, 2**33).map(lambda n: n / 4)
tar_members = st.tuples(names, st.sampled_from(list(KINDS)), names, st.integers(0, 0o7777), mtimes)


@given(
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.lists(st.tuples(tar_members, st.sampled_from([0, 1, 511, 512, 513])), max_size=4),
    st.sampled_from([{}, {"comment": "from git"}, {"mtime": "12.5"}]),
)
@settings(max_examples=200)
def test_tar_headers_agree_with_tarfile(form, members, global_headers):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form, pax_headers=global_headers) as archive:
        for (name, kind, link, mode, mtime), size in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.mtime, info.size = kind, mode, mtime, size * (kind == b"0")
            info.linkname = link if kind in b"12" else ""
            try:
                archive.addfile(info, io.BytesIO(bytes(size)))
            except ValueError:  # Too long or too large for ustar.
                continue
    data = buffer.getvalue()
    assume(members or not global_headers)
    ours = [
        (m.path.rstrip("/"), m.kind, m.size, m.mode, m.mtime_ns, m.link, m.offset)
        for m in Headers("a.tar", lambda size, offset: data[offset : offset + size])
    ]
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            theirs = [
                (
                    m.name,
                    KINDS[m.type],
                    m.size,
                    m.mode,
                    int(m.mtime * 4) * 250_000_000,
                    m.linkname,
                    m.offset_data,
                )
                for m in archive
            ]
    except tarfile.ReadError:  # It refuses a global header with nothing after it.
        theirs = []
    assert ours == theirs


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_member_over_8_gib(form):
    info = tarfile.TarInfo("big")
    info.size = 2**34 + 1
    header = info.tobuf(form)
    assert next(iter(Headers("a.tar", lambda size, at: header[at : at + size]))).size == 2**34 + 1


@given(
    st.dictionaries(names, st.tuples(st.binary(max_size=300), st.sampled_from([0, 8, 12, 14])), max_size=4),
    st.booleans(),
    st.binary(max_size=30),
)
def test_zip_index_agrees_with_zipfile(files, zip64, comment):
    with tempfile.TemporaryFile() as file, pytest.MonkeyPatch.context() as patch:
        if zip64:  # Makes every size and offset take the wide form, as in a 19 GB file.
            patch.setattr(zipfile, "ZIP64_LIMIT", 0)
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = comment
            for name, (data, method) in files.items():
                with archive.open(zip_info(name, method), "w", force_zip64=zip64) as member:
                    member.write(data)
        file.flush()
        with zipfile.ZipFile(file) as archive:
            theirs = [(m.filename, m.file_size, m.header_offset, archive.read(m)) for m in archive.infolist()]
        with open(os.dup(file.fileno()), "rb") as again:
            reader = Zip("a.zip", again, Limits())
            ours = [
                (m.path, m.size, m.offset, b"".join(map(bytes, reader.content(m)))) for m in reader.members()
            ]
    assert ours == theirs


def zip_info(name, method):
    info = zipfile.ZipInfo(name)
    info.compress_type = method
    return info


def outcome(data):
    """The files, or None if the archive is refused. Any other exception fails the test."""
    with tempfile.TemporaryDirectory() as scratch:
        archive, out = Path(scratch, "archive"), Path(scratch, "out")
        archive.write_bytes(data)
        try:
            return contents(extract(archive, out, workers=1).path)
        except BadArchive:
            assert os.listdir(scratch) == ["archive"]
            return None


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_archive_never_passes(name, tmp_path):
    files = random_files(4, 900)
    data = pack(tmp_path / name, files).read_bytes()
    assert outcome(data) == files
    # A plain tar is whole once the first block of its end marker is there.
    end = -(-len(data.rstrip(b"\0")) // 512) * 512 + 512 if name == "a.tar" else len(data)
    cuts = {*range(0, end, 512), *range(end - 12, end), *random.Random(0).sample(range(end), 30)}
    assert [cut for cut in sorted(cuts) if outcome(data[:cut]) is not None] == []


@pytest.mark.parametrize("name", [*FORMATS, "deflated.zip"])
def test_a_changed_byte_is_refused_or_harmless(name, tmp_path):
    # A plain tar has no checksum for content, so its files are empty here.
    files = {f"{'long/' * 3 * n}f": b"" if name == "a.tar" else b"%d text " % n * 50 for n in range(5)}
    with pytest.MonkeyPatch.context() as patch:
        if name == "deflated.zip":
            patch.setattr(zipfile, "ZipInfo", type("Deflated", (zipfile.ZipInfo,), {"__init__": deflating}))
        data = pack(tmp_path / name, files).read_bytes()
    chance, refused = random.Random(1), 0
    for _ in range(120):
        changed = bytearray(data)
        changed[chance.randrange(len(data.rstrip(b"\0")))] ^= chance.randint(1, 255)
        result = outcome(changed)
        assert result in (None, files)
        refused += result is None
    assert refused > 40


def deflating(self, *arguments, start=zipfile.ZipInfo.__init__):
    start(self, *arguments)
    self.compress_type = zipfile.ZIP_DEFLATED


def test_damaged_deflate64_is_refused(shared_data):
    data = (shared_data / "archives/lorem-ipsum-deflate64.zip").read_bytes()
    chance = random.Random(2)
    for _ in range(40):
        changed = bytearray(data)
        changed[chance.randrange(100, len(data) - 200)] ^= 0xFF
        assert outcome(changed) is None


@given(st.integers(0, 511), st.binary(min_size=1, max_size=12), st.sampled_from(list(b"0125SLKxgMD")))
@settings(max_examples=300)
def test_a_nonsense_header_with_a_right_checksum_ends_cleanly(position, junk, kind):
    header = bytearray(tarfile.TarInfo("name").tobuf())
    header[156] = kind
    header[position : position + len(junk)] = junk[: 512 - position]
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    data = bytes(header) + bytes(2048)
    try:
        members = list(Headers("a.tar", lambda size, offset: data[offset : offset + size]))
    except BadArchive:
        return
    assert all(member.size >= 0 for member in members)


def test_a_blank_stretch_is_not_taken_for_the_end(tmp_path):
    data = bytearray(pack(tmp_path / "a.tar", {str(n): bytes([n + 1]) * 512 for n in range(40)}).read_bytes())
    data[4096:8192] = bytes(4096)
    assert outcome(data) is None


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.zip", b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "HTML web page"),
        ("a.zip", b"", "is empty"),
        ("a.tar", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.zip", b"7z\xbc\xaf\x27\x1c", "7z"),
        ("a.tar.gz", gzip.compress(b"{}", mtime=0), "not a tar"),
        ("a.tar", b"hello", "starts with b'hello'"),
    ],
)
def test_what_is_no_archive_is_named(name, data, words, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadArchive, match=words):
        unarchive(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("name", FORMATS)
def test_half_an_archive_says_so_and_leaves_nothing(name, tmp_path):
    archive = pack(tmp_path / name, random_files(100, 3000))
    os.truncate(archive, archive.stat().st_size // 2)
    with pytest.raises(BadArchive, match="is cut short"):
        unarchive(archive, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").rglob("*")] == [".unarchive", "lock"]


def test_each_part_of_a_split_zip_says_so(tmp_path):
    (tmp_path / "file").write_bytes(random.Random(0).randbytes(150_000))
    tool("zip", "-s", "64k", "parts.zip", "file", cwd=tmp_path)
    for name in ("parts.z01", "parts.z02", "parts.zip"):
        with pytest.raises(BadArchive, match="one part of a split zip"):
            unarchive(tmp_path / name, tmp_path / "out")


def test_an_encrypted_zip_says_so(tmp_path):
    (tmp_path / "file").write_text("secret")
    tool("zip", "-P", "word", "a.zip", "file", cwd=tmp_path)
    with pytest.raises(BadArchive, match="encrypted"):
        unarchive(tmp_path / "a.zip", tmp_path / "out")
