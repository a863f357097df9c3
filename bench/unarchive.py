"""`prefect-training unarchive` beside the system's tools, whole command against whole command.

python bench/unarchive.py [--folder DIR] [--rounds N]     needs 6 GB, GNU tar, bsdtar and unzip
"""

import argparse
import gzip
import os
import random
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from pathlib import Path

OURS = [str(Path(sys.executable).parent / "prefect-training"), "unarchive"]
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


def measure(command):
    """Seconds, and peak memory in MB."""
    output = subprocess.check_output([sys.executable, "-Sc", MEASURE, *map(str, command)])
    return tuple(map(float, output.split()))


def compile_as_an_install_does(folder):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    for suffix in ("tar", "zip", "tar.gz"):
        measure([*OURS, make_archive(folder / f"one.{suffix}", 1, 100), folder / suffix])


def images(count, mean_size):
    """Random bytes compress as badly as JPEGs do."""
    chance = random.Random(0)
    pool = chance.randbytes(32 << 20)
    for number in range(count):
        size = chance.randint(mean_size // 2, mean_size * 3 // 2)
        start = chance.randrange(len(pool) - size)
        yield f"coco/train2017/{number:012}.jpg", pool[start : start + size]


def make_archive(path, count, mean_size):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in images(count, mean_size):
                archive.writestr(name, data)
        return path
    if path.suffix == ".gz":
        # zlib, as in `tar czf`, but in pieces on all cores.
        plain = make_archive(path.with_suffix(""), count, mean_size)
        with (
            open(plain, "rb") as source,
            open(path, "wb") as file,
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            pieces = iter(partial(source.read, 16 << 20), b"")
            file.writelines(pool.map(partial(gzip.compress, compresslevel=1), pieces))
        plain.unlink()
        return path
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
        for name, data in images(count, mean_size):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, BytesIO(data))
    return path


def commands(archive, out):
    peers = {"bsdtar": ["bsdtar", "-xf", archive, "-C", out]}
    if archive.suffix == ".zip":
        peers["unzip"] = ["unzip", "-q", archive, "-d", out]
    else:
        peers["GNU tar"] = ["tar", "-xf", archive, "-C", out]
    return {**peers, "cp": ["cp", archive, out], "ours": [*OURS, archive, out]}


def run_fresh(command, out, expected_files):
    """The output is emptied, not deleted: ext4 is slow to create files where it has just freed inodes."""
    if out.exists():
        for file in out.rglob("*"):
            if file.is_file():
                os.truncate(file, 0)
        out.rename(tempfile.mkdtemp(dir=out.parent))
    out.mkdir()
    result = measure(command)
    if command[0] != "cp":
        assert len(os.listdir(out / "coco/train2017")) == expected_files, command
    return result


def compare(folder, rounds):
    print(
        "| 10,000 files, 1.6 GB | ours | GNU tar | bsdtar | unzip | cp | ours / best peer | goal | repeat |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for suffix, goal in (("tar", 0.8), ("zip", 0.6), ("tar.gz", 0.8)):
        archive, out = make_archive(folder / f"coco.{suffix}", 10_000, 160_000), folder / "out"
        os.sync()
        times = {name: [] for name in commands(archive, out)}
        # Each tool's runs come together, so that it meets memory as it left it. On a virtual machine, the
        # first touch of a page can cost more than all the rest.
        for name, command in commands(archive, out).items():
            for turn in range(rounds):
                if name != "ours" and turn >= 2 and min(times[name]) > 2 * max(times["bsdtar"]):
                    break  # Far from being the best peer.
                times[name].append(run_fresh(command, out, 10_000)[0])
        repeat = statistics.median(measure([*OURS, archive, out])[0] for _ in range(3))
        median = {name: statistics.median(values) for name, values in times.items()}
        fastest = min(seconds for name, seconds in median.items() if name not in ("ours", "cp"))
        cells = [
            f"{median[n]:.2f} s" if n in median else "" for n in ("ours", "GNU tar", "bsdtar", "unzip", "cp")
        ]
        ratio = median["ours"] / fastest
        print(f"| {suffix} | {' | '.join(cells)} | {ratio:.2f} | {goal} | {repeat:.2f} s |", flush=True)
        archive.unlink()


def scale(folder, mean_size):
    print(f"\n| Files of {mean_size // 1000} kB | files | time | per file | peak memory | repeat |")
    print("|---|---|---|---|---|---|")
    for suffix in ("tar", "zip", "tar.gz"):
        for count in (FULL_COCO // 10, FULL_COCO):
            archive, out = make_archive(folder / f"many.{suffix}", count, mean_size), folder / "out"
            os.sync()
            seconds, memory = run_fresh([*OURS, archive, out], out, count)
            repeat, _ = measure([*OURS, archive, out])
            each = f"{seconds / count * 1e6:.0f} µs"
            print(f"| {suffix} | {count:,} | {seconds:.2f} s | {each} | {memory:.0f} MB | {repeat:.2f} s |")
            archive.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the file system to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the median of this many runs")
    parser.add_argument("--scale-kb", type=int, default=8, help="160 is real COCO's size, and needs 45 GB")
    parser.add_argument("--only", choices=["compare", "scale"])
    options = parser.parse_args()
    if missing := [tool for tool in ("tar", "bsdtar", "unzip") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        compile_as_an_install_does(Path(folder))
        if options.only != "scale":
            compare(Path(folder), options.rounds)
        if options.only != "compare":
            scale(Path(folder), options.scale_kb * 1000)


if __name__ == "__main__":
    main()
