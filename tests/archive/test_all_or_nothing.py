import hashlib
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_training.archive import BadArchive, extract, unarchive
from prefect_training.archive.threads import usable_cores
from prefect_training.errors import InvalidInput, TransientError
from tests.archive.making import contents, entry, pack, random_files, snapshot, symlink, times, walk
from tests.support.processes import BIN

FILES = random_files(300, 200)
# Unpacks in a child that sends itself a signal just before its Nth change to the file system.
SIGNALLED = """
import itertools, os, signal, sys
from prefect_training.archive import unarchive

def steps(archive, out, last, sent=signal.SIGKILL):
    count = itertools.count(1)
    def step(event, _):
        if (event == "open" or event.startswith("os.")) and next(count) == last:
            os.kill(os.getpid(), sent)
    sys.addaudithook(step)
    unarchive(archive, out, workers=2)

import gzip, zlib_ng.gzip_ng, shutil, tempfile, prefect_training.archive.zips
for line in sys.stdin:
    archive, out, last, sent = line.rstrip().split("\\t")
    if not (child := os.fork()):
        steps(archive, out, int(last), int(sent))
        os._exit(0)
    print(child, os.waitpid(child, os.WUNTRACED)[1], flush=True)
"""


@pytest.fixture(scope="module")
def signalled():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SIGNALLED], **pipes) as parent:

        def run(archive, out, step, sent=signal.SIGKILL):
            print(archive, out, step, int(sent), sep="\t", file=parent.stdin, flush=True)
            return tuple(map(int, parent.stdout.readline().split()))

        yield run


def identities(root):
    return {name: (found.st_ino, found.st_ctime_ns) for name, _, found in walk(root)}


@pytest.fixture(params=["a.tar", "a.tar.gz", "a.zip"])
def archive(request, tmp_path):
    return pack(tmp_path / request.param, FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_second_call_touches_nothing(archive, out):
    first = unarchive(archive, out)
    before = identities(out), identities(out / ".unarchive")
    assert unarchive(str(archive), f"{out}/") == first._replace(action="unchanged")
    assert (first.action, first.files, first.size) == ("unpacked", 300, sum(map(len, FILES.values())))
    assert (identities(out), identities(out / ".unarchive")) == before


def test_deleted_and_cut_files_are_mended_and_the_rest_left(archive, out):
    unarchive(archive, out)
    before, untouched = times(out), identities(out / "set/2")
    os.truncate(out / "set/0/0.jpg", 0)
    (out / "set/0/3.jpg").unlink()
    shutil.rmtree(out / "set/1")
    result = unarchive(archive, out)
    assert (result.action, result.warnings) == ("mended", ())
    assert (contents(out), times(out), identities(out / "set/2")) == (FILES, before, untouched)


def test_links_and_empty_folders_are_mended(tmp_path, out):
    links = [symlink("soft", "file"), entry("hard", tarfile.LNKTYPE, linkname="file")]
    archive = pack(tmp_path / "a.tar", {"file": b"1"}, *links, entry("empty", tarfile.DIRTYPE))
    before = snapshot(unarchive(archive, out).path)
    for remove, name in ((os.unlink, "soft"), (os.unlink, "hard"), (os.unlink, "file"), (os.rmdir, "empty")):
        remove(out / name)
        assert snapshot(unarchive(archive, out).path) == before


def test_a_changed_archive_replaces_its_files_and_spares_the_users(tmp_path, out):
    archive = pack(
        tmp_path / "a.tar", {"same": b"1", "new": b"old", "gone/x": b"1", "edited": b"1", "f": b"1"}
    )
    unarchive(archive, out)
    (out / "notes").write_text("mine")
    (out / "edited").write_text("mine")
    result = unarchive(pack(archive, {"same": b"1", "new": b"new", "f/now-a-folder": b"1"}), out)
    assert contents(out) == {
        "same": b"1",
        "new": b"new",
        "f/now-a-folder": b"1",
        "notes": b"mine",
        "edited": b"mine",
    }
    assert not (out / "gone").exists()
    assert result.warnings == ()


def test_a_new_archive_with_the_same_size_and_time_is_noticed(tmp_path, out):
    unarchive(archive := pack(tmp_path / "a.tar", {"file": b"old"}), out)
    before = archive.stat()
    while archive.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(pack(archive, {"file": b"new"}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(unarchive(archive, out).path) == {"file": b"new"}


def test_a_broken_new_archive_leaves_the_old_data(archive, out):
    unarchive(archive, out)
    os.truncate(archive, archive.stat().st_size // 2)
    with pytest.raises(BadArchive):
        unarchive(archive, out)
    assert contents(out) == FILES


def test_what_another_tool_left_is_replaced_and_what_differs_is_kept(tmp_path, out):
    (out / "set").mkdir(parents=True)
    archive = pack(out / "a.tar", {"set/half": b"whole", "set/mine": b"theirs", "set/place": b"file"})
    (out / "set/half").write_bytes(b"wh")
    (out / "set/mine").write_bytes(b"my work")
    (out / "set/place").mkdir()
    (out / "set/place/inner").write_bytes(b"more work")
    result = unarchive(archive, out)
    assert contents(out / "set") == {"half": b"whole", "mine": b"theirs", "place": b"file"}
    (kept,) = (out / ".unarchive/replaced").iterdir()
    assert contents(kept) == {"set/mine": b"my work", "set/place/inner": b"more work"}
    assert str(kept) in result.warnings[0]
    assert unarchive(archive, out).action == "unchanged"


def test_an_archive_never_replaces_itself(tmp_path):
    before = pack(archive := tmp_path / "a.tar", {"a.tar": b"inner"}).read_bytes()
    with pytest.raises(InvalidInput, match="replace the archive"):
        unarchive(archive, tmp_path)
    assert archive.read_bytes() == before


def test_a_folder_of_archives_is_one_data_set(tmp_path, out):
    (folder := tmp_path / "zips").mkdir()
    pack(folder / "a.zip", {"train/1": b"1", "both": b"first"})
    pack(folder / "b.TAR", {"val/2": b"2", "both": b"second"})
    (folder / "README.txt").write_text("no archive")
    (folder / "._a.zip").write_text("from a Mac")
    assert contents(unarchive(folder, out).path) == {"train/1": b"1", "val/2": b"2", "both": b"second"}
    assert unarchive(folder, out).action == "unchanged"
    (folder / "b.TAR").unlink()
    assert contents(unarchive(folder, out).path) == {"train/1": b"1", "both": b"first"}


def test_a_folder_unpacked_into_itself_leaves_inner_archives_packed(tmp_path):
    inner = pack(tmp_path / "inner.zip", {"deep": b"1"}).read_bytes()
    (folder := tmp_path / "here").mkdir()
    pack(folder / "outer.tar", {"inner.zip": inner})
    assert [unarchive(folder, folder).action for _ in range(2)] == ["unpacked", "unchanged"]


def test_separate_calls_share_a_destination(tmp_path, out):
    archives = [pack(tmp_path / f"{name}.zip", {f"coco/{name}": b"1"}) for name in ("train", "val")]
    assert [unarchive(archive, out).action for archive in archives * 2] == ["unpacked"] * 2 + [
        "unchanged"
    ] * 2
    assert contents(out) == {"coco/train": b"1", "coco/val": b"1"}


def test_a_later_copy_replaces_an_earlier_one(tmp_path, out):
    for name in ("one", "two"):
        unarchive(pack(tmp_path / f"{name}.tar", {name: b"1"}), out, known_as=["/on/the/worker.tar"])
    assert contents(out) == {"two": b"1"}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize("start", ["fresh", "damaged", "older version"])
def test_kill_9_at_any_step_then_a_rerun_gives_the_right_tree(name, start, signalled, tmp_path):
    files = random_files(5, 200)
    links = [symlink("soft", "set"), entry("hard", tarfile.LNKTYPE, linkname="set/2/2.jpg")]
    archive = pack(tmp_path / name, files, *links)
    expected = snapshot(extract(archive, tmp_path / "expected").path)
    for step in range(1, 1000):
        out = tmp_path / str(step)
        if start == "damaged":
            os.truncate(unarchive(archive, out).path / "set/0/0.jpg", 0)
            shutil.rmtree(out / "set/1")
        elif start == "older version":
            older = pack(tmp_path / "older.tar", {"set/0/0.jpg": b"older", "dropped/x": b"1"})
            unarchive(older, out, known_as=[str(archive)])
        if signalled(archive, out, step)[1] == 0:
            break
        if start == "fresh" and (out / "set").exists():
            assert len(contents(out / "set")) == len(files)
        result = unarchive(archive, out)
        assert (snapshot(out), result.warnings) == (expected, ()), step
        assert unarchive(archive, out).action == "unchanged"
    assert 15 < step < 999


def test_repeated_kills_at_random_moments(archive, signalled, out):
    chance = random.Random(0)
    assert all(signalled(archive, out, chance.randint(1, 300))[1] == signal.SIGKILL for _ in range(8))
    assert contents(unarchive(archive, out).path) == FILES


def test_a_killed_run_resumes(archive, signalled, out):
    signalled(archive, out, 400)
    staged = identities(out / ".unarchive/staging")
    unarchive(archive, out)
    assert len(staged.items() & identities(out).items()) > 150


def test_many_processes_unpack_once(archive, out):
    command = [BIN / "prefect-training", "unarchive", "--json", archive, out]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    actions = sorted(json.loads(child.communicate()[0])["action"] for child in children)
    assert actions == ["unchanged"] * 3 + ["unpacked"]
    assert contents(out) == FILES


def test_waiters_take_over_when_the_holder_dies(signalled, tmp_path, out):
    archive = pack(tmp_path / "a.tar", FILES)
    holder, status = signalled(archive, out, 100, signal.SIGSTOP)
    assert os.WIFSTOPPED(status)
    waiting = [threading.Event() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        try:
            calls = [
                pool.submit(
                    unarchive, archive, out, progress=lambda p, e=event: p.stage == "waiting" and e.set()
                )
                for event in waiting
            ]
            assert all(event.wait(120) for event in waiting)
        finally:
            os.kill(holder, signal.SIGKILL)
    assert sorted(call.result().action for call in calls) == ["unchanged", "unchanged", "unpacked"]
    assert contents(out) == FILES


def test_an_archive_that_changes_meanwhile_is_not_marked_done(tmp_path, out):
    archive = pack(tmp_path / "a.tar", FILES)
    with pytest.raises(TransientError, match="changed while"):
        unarchive(archive, out, progress=lambda _: os.utime(archive, (1, 1)))
    assert contents(out) == {}


def test_a_checksum_is_verified_even_after_an_unverified_call(tmp_path, out):
    unarchive(archive := pack(tmp_path / "a.tar", FILES), out)
    with pytest.raises(BadArchive, match="has the SHA-256"):
        unarchive(archive, out, sha256="0" * 64)
    digest, stages = hashlib.sha256(archive.read_bytes()).hexdigest(), []
    for given in (f" {digest.upper()}\n", {"a.tar": digest}):
        assert unarchive(archive, out, sha256=given, progress=stages.append).action == "unchanged"
    assert [progress.stage for progress in stages] == ["verifying"]


def test_a_spoilt_record_is_not_done_and_a_newer_one_is_refused(tmp_path, out):
    unarchive(archive := pack(tmp_path / "a.tar", FILES), out)
    (record,) = (out / ".unarchive").glob("*.json")
    record.write_text("")
    assert unarchive(archive, out)[3:] == ("unpacked", ())
    record.write_text('{"format": 99}')
    with pytest.raises(InvalidInput, match="newer"):
        unarchive(archive, out)


def test_extract_leaves_only_the_files_and_wants_an_empty_folder(archive, tmp_path, out):
    out.mkdir()
    assert contents(extract(archive, out).path) == FILES
    assert (os.listdir(out), sorted(os.listdir(tmp_path))) == (["set"], [archive.name, "out"])
    with pytest.raises(InvalidInput, match="not empty"):
        extract(archive, out)


@pytest.mark.parametrize(
    ("source", "destination", "options", "words"),
    [
        ("nope.tar", "out", {}, "does not exist"),
        ("", "out", {}, "No archive was named"),
        ("empty", "out", {}, "holds no archive"),
        ("ftp://127.0.0.1/a.tar", "out", {}, "ftp:// is not supported"),
        ("a.tar", "a.tar", {}, "writable folder"),
        ("a.tar", "s3://bucket/out", {}, "Give a folder"),
        ("a.tar", "", {}, "Give a folder"),
        ("a.tar", "out", {"workers": 0}, "1 or more"),
        ("a.tar", "out", {"sha256": "abc"}, "not a SHA-256"),
        ("a.tar", "out", {"sha256": {"b.tar": "0" * 64}}, "the archives are a.tar"),
    ],
)
def test_bad_arguments(source, destination, options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack(tmp_path / "a.tar", {"file": b"1"})
    (tmp_path / "empty").mkdir()
    with pytest.raises(InvalidInput, match=words):
        unarchive(source, destination, **options)
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "empty"]


def test_progress_rises_to_the_total(archive, out):
    reports = []
    unarchive(archive, out, progress=reports.append)
    done = [progress.done for progress in reports]
    assert done == sorted(done)
    assert len(set(done)) > 2
    assert done[-1] == reports[-1].total == archive.stat().st_size


def test_a_terminal_gets_a_bar(tmp_path, out):
    screen, terminal = pty.openpty()
    command = [BIN / "prefect-training", "unarchive", pack(tmp_path / "a.tar", FILES), out]
    done = subprocess.run(command, stderr=terminal, stdout=subprocess.PIPE, check=True)
    os.close(terminal)
    with open(screen, "rb") as drawn:
        assert b"100% [####" in drawn.read1()
    assert done.stdout.startswith(b"Unpacked: 300 files")


def test_only_the_allowed_cores_are_counted(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5}, raising=False)
    assert usable_cores() == 1


def test_a_hard_link_whose_target_was_replaced_can_be_mended(tmp_path):
    link, newer = entry("b", tarfile.LNKTYPE, linkname="a"), entry("a", data=b"new")
    archive = pack(tmp_path / "appended.tar", {"a": b"old"}, link, newer)
    (unarchive(archive, tmp_path / "out").path / "b").unlink()
    mended = unarchive(archive, tmp_path / "out")
    assert (mended.action, contents(mended.path)) == ("mended", {"a": b"new", "b": b"old"})
