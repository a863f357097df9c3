"""`prefect-training unarchive` beside the system's tools, whole command against whole command.

python bench/unarchive.py [--folder DIR] [--rounds N] [--only PART]     needs 6 GB, GNU tar, bsdtar and unzip
"""

import argparse
import os
import random
import shutil
import statistics
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

from PIL import Image

OURS = [str(Path(sys.executable).parent / "prefect-training"), "unarchive"]
# With no site-packages, as on a compute node where nothing is installed.
SOURCE = Path(__file__).resolve().parents[1] / "src"
BARE = ["env", f"PYTHONPATH={SOURCE}", sys.executable, "-Sm", "prefect_training.archive"]
FILES = 10_000
FULL_COCO = 118_287
# A small parent, since a child's peak memory starts from its parent's.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
sys.exit(status != 0)
"""
# The kernel's share: a process on each core writes as many files and bytes, and parses and checks nothing.
# With gzip they read nothing either, and one more process inflates beside them.
FLOOR = """
import os, sys
archive, count, cores = os.open(sys.argv[1], os.O_RDONLY), int(sys.argv[3]), os.cpu_count()
os.makedirs(folder := sys.argv[2] + "/coco/train2017")
os.chdir(folder)
is_gzip = sys.argv[1].endswith(".gz")
data = bytearray(os.fstat(archive).st_size // count)
for core in range(cores):
    if not os.fork():
        for number in range(core, count, cores):
            output = os.open(f"{number:012}.jpg", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            is_gzip or os.preadv(archive, [data], number * len(data))
            os.write(output, data)
            os.utime(output, (1, 1))
            os.close(output)
        os._exit(0)
if is_gzip:
    from zlib_ng import gzip_ng
    stream = gzip_ng.open(sys.argv[1])
    while stream.read(1 << 20):
        pass
sys.exit(any([os.wait()[1] for _ in range(cores)]))
"""


def measure(command):
    """Seconds, and peak memory in MB."""
    output = subprocess.check_output([sys.executable, "-Sc", MEASURE, *map(str, command)])
    return tuple(map(float, output.split()))


def compile_as_an_install_does(folder):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    plain = make_tar(folder / "one.tar", 1, 100)
    for archive in (plain, make_zip(folder / "one.zip", 1, 100), gzipped(plain)):
        for number, command in enumerate((OURS, BARE)):
            measure([*command, archive, f"{archive}-{number}"])


@cache
def noise():
    """gzip gives up on most of it, and stores it as it is."""
    return random.Random(0).randbytes(32 << 20)


@cache
def jpegs():
    """gzip gains a percent or so on these, as on COCO's, and they are then far slower to inflate."""
    chance, pool = random.Random(0), BytesIO()
    while pool.tell() < 4 << 20:
        picture = Image.frombytes("RGB", (160, 120), chance.randbytes(160 * 120 * 3))
        picture.resize((640, 480)).save(pool, "JPEG", quality=95)
    return pool.getvalue()


def images(count, mean_size, pool):
    chance = random.Random(0)
    for number in range(count):
        size = chance.randint(mean_size // 2, mean_size * 3 // 2)
        start = chance.randrange(len(pool) - size)
        yield f"coco/train2017/{number:012}.jpg", pool[start : start + size]


def make_zip(path, count, mean_size):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in images(count, mean_size, noise()):
            archive.writestr(name, data)
    return path


def make_tar(path, count, mean_size, content=noise):
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
        for name, data in images(count, mean_size, content()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, BytesIO(data))
    return path


def gzipped(plain):
    """One stream from zlib, as from `tar czf`, but made on all cores, as pigz does."""
    size, crc, piece = plain.stat().st_size, 0, 16 << 20

    def deflated(start):
        data, deflater = os.pread(source.fileno(), piece, start), zlib.compressobj(1, wbits=-15)
        end = zlib.Z_SYNC_FLUSH if start + piece < size else zlib.Z_FINISH
        return data, deflater.compress(data) + deflater.flush(end)

    path = plain.with_suffix(".tar.gz")
    with open(plain, "rb") as source, open(path, "wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        file.write(b"\x1f\x8b\x08" + bytes(7))
        for data, packed in pool.map(deflated, range(0, size, piece)):
            crc = zlib.crc32(data, crc)
            file.write(packed)
        file.write(struct.pack("<II", crc, size % 2**32))
    return path


@contextmanager
def fresh(out, expected_files):
    """Afterwards it is emptied, not deleted: ext4 is slow to create files where it has just freed inodes."""
    out.mkdir()
    yield
    assert len(os.listdir(out / "coco/train2017")) == expected_files
    files = [os.path.join(folder, name) for folder, _, names in os.walk(out) for name in names]
    # What has reached the disk may be freed slowly, a file at a time.
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda first: [os.truncate(file, 0) for file in files[first::64]], range(64)))
    out.rename(tempfile.mkdtemp(dir=out.parent))


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as hog:
        try:
            yield
        finally:
            hog.kill()


def row(title, goal, archive, rounds, names):
    out = archive.with_name("out")
    commands = {
        "bsdtar": ["bsdtar", "-xf", archive, "-C", out],
        "GNU tar": ["tar", "-xf", archive, "-C", out],
        "unzip": ["unzip", "-q", archive, "-d", out],
        "ours": [*OURS, archive, out],
        "bare": [*BARE, archive, out],
        "floor": [sys.executable, "-c", FLOOR, archive, out, FILES],
    }
    os.sync()
    # Each tool's runs come together, after one that does not count, so that it meets memory as it left it.
    # On a virtual machine, the first touch of a page can cost more than all the rest.
    with fresh(out, FILES):
        measure(commands["bsdtar"])
    median = {}
    for name in ("bsdtar", "ours", *names):
        times = []
        for _ in range(rounds):
            subprocess.run(["cat", archive], stdout=subprocess.DEVNULL, check=True)  # Into the page cache.
            with fresh(out, FILES):
                times.append(measure(commands[name])[0])
            if name not in ("bsdtar", "ours", "floor") and min(times) > 1.25 * median["bsdtar"]:
                break  # Far from being the best peer.
        median[name] = statistics.median(times)
    best = min(median[name] for name in ("bsdtar", "GNU tar", "unzip") if name in median)
    cells = [f"{median[n]:.2f} s" if n in median else "" for n in ("ours", "bsdtar", "GNU tar", "unzip")]
    ratios = [f"{median[n] / best:.2f}" if n in median else "" for n in ("ours", "floor", "bare")]
    print("|", " | ".join([title, *cells, ratios[0], str(goal), *ratios[1:]]), "|", flush=True)


def compare(folder, rounds, only):
    print("| 10,000 files, 1.6 GB | ours | bsdtar | GNU tar | unzip | ratio | goal | floor | bare Python |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    archive = folder / "coco.tar"
    if only in ("tar", "compare", None):
        row("tar", 0.6, make_tar(archive, FILES, 160_000), rounds, ["floor", "GNU tar"])
        with busy_core():
            row("tar, one core busy", 0.9, archive, rounds, ["floor", "GNU tar"])
    if only in ("gzip", "compare", None):
        for title, content, names in (
            ("noise", noise, ["floor"]),
            ("JPEGs", jpegs, ["floor", "GNU tar", "bare"]),
        ):
            packed = gzipped(make_tar(archive, FILES, 160_000, content))
            archive.unlink()
            row(f"tar.gz of {title}", 0.75, packed, rounds, names)
            packed.unlink()
    if only in ("zip", "compare", None):
        archive.unlink(missing_ok=True)
        row("zip", 0.4, archive := make_zip(folder / "coco.zip", FILES, 160_000), rounds, ["floor", "unzip"])
    archive.unlink(missing_ok=True)


def scale(folder, mean_size, rounds):
    print(f"\n| {mean_size // 1000} kB each | files | time | a file | memory | repeat | --recheck | find |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for count in (FULL_COCO // 10, FULL_COCO):
        plain = make_tar(folder / "many.tar", count, mean_size)
        for archive in (plain, make_zip(folder / "many.zip", count, mean_size), gzipped(plain)):
            os.sync()
            with fresh(out := folder / "out", count):
                print("|", " | ".join(scale_row(archive, out, count, rounds)), "|", flush=True)
            archive.unlink()


def scale_row(archive, out, count, rounds):
    seconds, memory = measure(ours := [*OURS, archive, out])
    yield from (archive.name.partition(".")[2], f"{count:,}", f"{seconds:.2f} s")
    yield from (f"{seconds / count * 1e6:.0f} µs", f"{memory:.0f} MB")
    for look in (ours, [*ours, "--recheck"], ["find", out, "-size", "0"]):
        yield f"{statistics.median(measure(look)[0] for _ in range(rounds)):.2f} s"
    if archive.suffix == ".tar":
        (purged := out / f"coco/train2017/{1:012}.jpg").unlink()
        measure(ours)
        assert purged.exists(), "A purge went unnoticed."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the file system to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the median of this many runs")
    parser.add_argument("--scale-kb", type=int, default=2, help="160 is real COCO's size, and needs 80 GB")
    parser.add_argument("--only", choices=["compare", "tar", "gzip", "zip", "scale"])
    options = parser.parse_args()
    if missing := [tool for tool in ("tar", "bsdtar", "unzip") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        compile_as_an_install_does(Path(folder))
        if options.only != "scale":
            compare(Path(folder), options.rounds, options.only)
        if options.only in ("scale", None):
            scale(Path(folder), options.scale_kb * 1000, options.rounds)


if __name__ == "__main__":
    main()
