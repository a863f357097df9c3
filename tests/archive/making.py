"""Builds archives and trees, and reads trees back for comparison."""

import io
import os
import random
import shutil
import stat
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest

MTIME = 1_600_000_000


def tool(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    env = {**os.environ, "LC_ALL": "C.UTF-8"}
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, env=env, **options)


def entry(name, kind=tarfile.REGTYPE, data=b"", **fields):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mtime = kind, len(data), MTIME
    for field, value in fields.items():
        setattr(member, field, value)
    return member, data


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=target)


def pack(path, files, *entries):
    """The suffix picks the format. `entries` come from `entry`, for tars."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name, (2020, 1, 1, 0, 0, 0)), data)
        return path
    compression = {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}.get(path.suffix, "")
    with tarfile.open(path, f"w:{compression}") as archive:
        for member, data in [*(entry(name, data=data) for name, data in files.items()), *entries]:
            archive.addfile(member, io.BytesIO(data))
    if path.suffix == ".zst":
        import zstandard

        path.write_bytes(zstandard.ZstdCompressor(write_checksum=True).compress(path.read_bytes()))
    return path


def random_files(count, size, seed=0):
    chance = random.Random(seed)
    return {f"set/{n % 3}/{n}.jpg": chance.randbytes(chance.randint(1, size)) for n in range(count)}


def walk(root):
    for folder, folders, files in os.walk(root):
        if folder == str(root) and ".unarchive" in folders:
            folders.remove(".unarchive")
        for name in folders + files:
            path = os.path.join(folder, name)
            yield os.path.relpath(path, root), path, os.lstat(path)


def contents(root):
    return {name: (root / name).read_bytes() for name, _, found in walk(root) if stat.S_ISREG(found.st_mode)}


def times(root):
    return {name: found.st_mtime_ns for name, _, found in walk(root)}


def snapshot(root):
    """Everything that two tools should agree on."""
    tree = {}
    for name, path, found in walk(root):
        if stat.S_ISREG(found.st_mode):
            tree[name] = (
                (root / name).read_bytes(),
                found.st_mode & 0o755,
                found.st_mtime_ns,
                found.st_nlink,
            )
        else:
            tree[name] = os.readlink(path) if stat.S_ISLNK(found.st_mode) else "folder"
    return tree


def random_tree(root, seed):
    chance = random.Random(seed)
    folders, files = [root], []
    root.mkdir()
    for number in range(60):
        letters = chance.choices("abc XYZ-_.é€字", k=chance.choice([3, 10, 70]))
        path = chance.choice(folders) / f"{number}{''.join(letters)}x"
        roll = chance.random()
        if roll < 0.2 and len(bytes(path)) < 600:
            path.mkdir()
            folders.append(path)
        elif roll < 0.27 and files:
            path.symlink_to(os.path.relpath(chance.choice(files), path.parent))
        elif roll < 0.34 and files:
            os.link(chance.choice(files), path)
        else:
            size = chance.choice([0, 1, 511, 512, 513, 20_000])
            path.write_bytes(chance.choice([chance.randbytes(size), b"text " * size]))
            path.chmod(chance.choice([0o644, 0o755, 0o600, 0o444]))
            os.utime(path, ns=(0, chance.randrange(10**18, 2 * 10**18)))
            files.append(path)
    (root / "large").write_bytes(chance.randbytes(1000) * 4500)
    return root


def write_zip(path, members):
    """Stored members from a DOS host, with no flags and no Zip64. A number stands for that many zeros."""
    index = b""
    with open(path, "wb") as file:
        for name, data in members.items():
            size, crc = (data, 0) if isinstance(data, int) else (len(data), zlib.crc32(data))
            shared = struct.pack(
                "<HHHIIIIHH", 20, 0, 0, 1 << 21, crc, size % 2**32, size % 2**32, len(name), 0
            )
            index += b"PK\1\2\x14\0" + shared + struct.pack("<10xI", file.tell() % 2**32) + name
            file.write(b"PK\3\4" + shared + name)
            if isinstance(data, int):
                file.seek(data, 1)
            else:
                file.write(data)
        end = struct.pack("<4xHHII2x", len(members), len(members), len(index), file.tell() % 2**32)
        file.write(index + b"PK\5\6" + end)
    return path
