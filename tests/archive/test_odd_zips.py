"""Zips as Windows, macOS and installers write them."""

import zipfile

import pytest

from prefect_training.archive import BadArchive, Limits, extract, unarchive
from prefect_training.archive.command import main
from prefect_training.archive.zips import Zip
from prefect_training.errors import InvalidInput
from tests.archive.making import contents, pack, random_files, write_zip

FILES = random_files(5, 3000)


@pytest.mark.parametrize(
    ("encoding", "name"), [("gbk", "图片/淺.jpg"), ("cp932", "表/ソ.jpg"), ("cp437", "Öl/ä")]
)
def test_names_in_a_code_page_need_its_name(encoding, name, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {name.replace("/", "\\").encode(encoding): b"1"})
    with pytest.raises(BadArchive, match="--metadata-encoding"):
        unarchive(archive, tmp_path / "out")
    main([str(archive), str(tmp_path / "out"), "--metadata-encoding", encoding])
    assert contents(tmp_path / "out") == {name: b"1"}
    assert contents(extract(archive, tmp_path / "new", metadata_encoding=encoding).path) == {name: b"1"}


def test_correcting_the_encoding_replaces_the_garbled_names(tmp_path):
    archive, out = write_zip(tmp_path / "a.zip", {"淺.jpg".encode("gbk"): b"1"}), tmp_path / "out"
    unarchive(archive, out, metadata_encoding="cp437")
    assert contents(unarchive(archive, out, metadata_encoding="gbk").path) == {"淺.jpg": b"1"}
    assert unarchive(archive, out, metadata_encoding="GBK").action == "unchanged"
    with pytest.raises(InvalidInput, match="'chinese windows' is not an encoding"):
        unarchive(archive, out, metadata_encoding="chinese windows")


def test_names_marked_as_utf8_ignore_the_encoding(tmp_path):
    archive = pack(tmp_path / "a.zip", {"图.jpg": b"1"})
    assert contents(unarchive(archive, tmp_path / "out", metadata_encoding="gbk").path) == {"图.jpg": b"1"}


def test_offsets_that_wrap_at_4_gib_are_followed(tmp_path):
    members = {b"first": b"1", b"a": 3 << 30, b"b": 3 << 30, b"middle": b"2", b"c": 3 << 30, b"last": b"3"}
    with open(write_zip(tmp_path / "a.zip", members), "rb") as file:
        reader = Zip("a.zip", file, Limits())
        small = {m.path: b"".join(map(bytes, reader.content(m))) for m in reader.members() if m.size == 1}
    assert small == {"first": b"1", "middle": b"2", "last": b"3"}


@pytest.mark.parametrize("after", [b"file", b"folder/"])
def test_a_size_that_wraps_is_refused_as_what_it_is(after, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {b"film": (4 << 30) + 9, after: b""})
    with pytest.raises(BadArchive, match=r"Zip64 .* Finder .* `ditto"):
        unarchive(archive, tmp_path / "out")


def test_a_large_lzma_member(tmp_path):
    files = {"large": b"".join(random_files(3, 2_000_000).values()) + bytes(5_000_000), "empty": b""}
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_LZMA) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    assert contents(unarchive(tmp_path / "a.zip", tmp_path / "out").path) == files


@pytest.mark.parametrize("adjusted", [False, True])
@pytest.mark.parametrize("zip64", [False, True])
def test_a_self_extractor_unpacks(adjusted, zip64, tmp_path, monkeypatch):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    program, path = b"MZ" + bytes(5000), tmp_path / "a.exe"
    path.write_bytes(program if adjusted else b"")
    with zipfile.ZipFile(path, "a") as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    path.write_bytes((b"" if adjusted else program) + path.read_bytes())
    assert contents(unarchive(path, tmp_path / "out").path) == FILES


def test_a_zip_inside_a_cut_one_is_not_taken_for_a_self_extractor(tmp_path):
    outer = pack(tmp_path / "a.zip", {"inner.zip": pack(tmp_path / "inner.zip", FILES).read_bytes()})
    outer.write_bytes(outer.read_bytes()[:-30])
    with pytest.raises(BadArchive, match="is damaged"):
        unarchive(outer, tmp_path / "out")


def test_what_the_first_release_unpacked_as_cp437_can_still_be_mended(tmp_path, monkeypatch):
    archive, out = (
        write_zip(tmp_path / "a.zip", {"Öl".encode("cp437"): b"1", "Bär".encode(): b"2"}),
        tmp_path / "out",
    )
    with monkeypatch.context() as patch:
        patch.setattr(Zip, "decoded", lambda _, raw, *__: "Öl" if raw == b"\x99l" else raw.decode())
        unarchive(archive, out)
    for name in ("Öl", "Bär"):
        (out / name).unlink()
    assert (unarchive(archive, out).action, contents(out)) == ("mended", {"Öl": b"1", "Bär": b"2"})


@pytest.mark.parametrize("name", ["图片/1.jpg", "目录", "猫/a.jpg", "cat图.jpg"])
def test_gbk_names_that_pass_for_utf8_need_the_option_too(name, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {name.encode("gbk"): b"1"})
    with pytest.raises(BadArchive, match=r"--metadata-encoding.* gbk .* utf-8"):
        unarchive(archive, tmp_path / "out")
    for encoding, meant in (("gbk", name), ("utf-8", name.encode("gbk").decode())):
        assert contents(unarchive(archive, tmp_path / "out", metadata_encoding=encoding).path) == {
            meant: b"1"
        }


def test_unmarked_utf8_needs_no_option(tmp_path):
    files = dict.fromkeys(["café.jpg", "élan", "图片/1.jpg", "Фото", "Öl"], b"1")
    archive = write_zip(tmp_path / "a.zip", {name.encode(): data for name, data in files.items()})
    assert contents(unarchive(archive, tmp_path / "out").path) == files
