"""Readers for plain and compressed tars."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from prefect_training.archive.gzips import open_gzip
from prefect_training.archive.members import (
    CHUNK,
    BadArchive,
    Member,
    cut_short,
    damaged,
    missing_library,
    read_reusing_memory,
    write_all,
)
from prefect_training.archive.safety import Limits
from prefect_training.archive.tar_headers import BLOCK, RECORD, ZEROS, Headers, is_header


def copy_in_chunks(
    name: str, read_at: Callable[[int, int], bytes | memoryview], member: Member, output: int
) -> None:
    offset = member.offset
    for start, length in [(0, member.size)] if member.detail is None else member.detail:
        os.lseek(output, start, os.SEEK_SET)
        end = offset + length
        while offset < end:
            data = read_at(min(CHUNK, end - offset), offset)
            if not data:
                raise cut_short(name, f"it ends inside {member.path!r}")
            write_all(output, data)
            offset += len(data)
    if member.detail is not None:
        os.ftruncate(output, member.size)


class PlainTar:
    """A tar whose members can be read in any order."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self.fd = file.fileno()
        self.size = os.fstat(self.fd).st_size

    def read_at(self, size: int, offset: int) -> bytes:
        if offset > self.size:
            raise cut_short(self.name, f"it has {self.size:,} bytes and needs at least {offset:,}")
        return os.pread(self.fd, size, offset)

    def members(self) -> Iterator[Member]:
        return iter(Headers(self.name, self.read_at))

    def load(self, member: Member) -> Member:
        return member

    def position(self, member: Member) -> int:
        return member.offset

    def copy(self, member: Member, output: int) -> None:
        # Reading and writing is quicker than sendfile, which fills the page cache in small pieces.
        if member.detail is None and member.size <= CHUNK:
            data = read_reusing_memory(self.fd, member.size, member.offset)
            if len(data) == member.size:
                write_all(output, data)
                return
        copy_in_chunks(self.name, partial(read_reusing_memory, self.fd), member, output)


class Loaded(NamedTuple):
    """A member's content, read ahead so that another thread can write it."""

    data: memoryview
    extents: list[tuple[int, int]] | None


class CompressedTar:
    """A tar that can be read only once, from start to end."""

    seekable = False

    def __init__(self, name: str, file: BinaryIO, compression: str, limits: Limits) -> None:
        self.name = name
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self.compression = compression
        self.limits = limits
        self.stream = decompressing(name, file, compression)
        # The latest piece of the tar, and where it starts. Members are views of such pieces, not copies.
        self.piece, self.start = memoryview(b""), 0
        # Once glibc has freed a block this large, it stops handing each freed piece back to the system.
        bytes(30 << 20)

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self.stream.read(size)
        except EOFError:
            raise cut_short(self.name, f"its {self.compression} data stops in the middle") from None
        except Exception as error:  # Each library has error types of its own.
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise damaged(self.name, f"its {self.compression} data is corrupt ({error})") from None
        return data

    def next_piece(self) -> bool:
        self.start += len(self.piece)
        # The first header says whether this is a tar at all, whatever is wrong further on.
        self.piece = memoryview(self.read(CHUNK if self.start else BLOCK))
        return bool(self.piece)

    def view_at(self, size: int, offset: int) -> memoryview:
        # Headers can be a bomb too, and they count towards no member's size.
        self.limits.check_expansion(self.name, offset, self.size)
        while offset > self.start + len(self.piece):
            if not self.next_piece():
                raise cut_short(self.name, "the tar inside it ends in the middle of a file")
        end = offset + size
        parts = [self.piece[offset - self.start : end - self.start]]
        while end > self.start + len(self.piece) and self.next_piece():
            parts.append(self.piece[: end - self.start])
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def read_at(self, size: int, offset: int) -> bytes:
        data = bytes(self.view_at(size, offset))
        if offset == 0 and data != ZEROS and not is_header(data):
            self.view_at(16 * CHUNK, len(data))  # If it is damage, the decompressor will say so.
            raise BadArchive(
                f"{self.name} is {self.compression} data, but what it holds is not a tar. "
                "Decompress it yourself, or pack it with tar."
            )
        return data

    def members(self) -> Iterator[Member]:
        return iter(Headers(self.name, self.read_at))

    def load(self, member: Member) -> Member:
        size = member.size if member.detail is None else sum(length for _, length in member.detail)
        data = self.view_at(size, member.offset)
        if len(data) < size:
            raise cut_short(self.name, f"it ends inside {member.path!r}")
        return Member(*member[:-2], 0, Loaded(data, member.detail))

    def position(self, member: Member) -> int:
        return self.file.tell()

    def copy(self, member: Member, output: int) -> None:
        if not isinstance(member.detail, Loaded):
            copy_in_chunks(self.name, self.view_at, member, output)
            return
        data, extents = member.detail
        if extents is None:
            write_all(output, data)
        else:
            copy_in_chunks(
                self.name, lambda n, at: data[at : at + n], member._replace(detail=extents), output
            )


def decompressing(name: str, file: BinaryIO, compression: str) -> Any:
    if compression == "gzip":
        return open_gzip(file)
    if compression == "bzip2":
        import bz2

        return bz2.BZ2File(file)
    if compression == "xz":
        import lzma

        return lzma.LZMAFile(file, format=lzma.FORMAT_XZ)  # Left to guess, it takes padding for a cut stream.
    try:
        import zstandard
    except ImportError:
        raise missing_library(name, "zstd", "zstandard") from None
    frames: Any = FirstBytes(file, end_of_zstd(name, file.fileno()))
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As made by `zstd --long=31`.
    reader: Any = decompressor.stream_reader(frames, read_size=CHUNK, read_across_frames=True)
    return io.BufferedReader(reader)


class FirstBytes(NamedTuple):
    """A file, as if it stopped at `end`."""

    file: BinaryIO
    end: int

    def read(self, size: int) -> bytes:
        return self.file.read(min(size, self.end - self.file.tell()))


def end_of_zstd(name: str, fd: int) -> int:
    """Walk the frames' block headers, since zstandard's reader takes a cut file for a finished one."""
    size, offset = os.fstat(fd).st_size, 0

    def field(length: int, at: int) -> int:
        if at + length > size:
            raise cut_short(name, "its zstd data stops in the middle")
        return int.from_bytes(os.pread(fd, length, at), "little")

    while offset < size:
        # bsdtar pads what it writes to a pipe with zeros.
        if size - offset < RECORD and not any(os.pread(fd, RECORD, offset)):
            break
        magic = field(4, offset)
        if magic >> 4 == 0x184D2A5:  # A skippable frame.
            offset += 8 + field(4, offset + 4)
            continue
        if magic != 0xFD2FB528:
            raise damaged(name, f"there is no zstd frame at byte {offset:,}")
        flags = field(1, offset + 4)
        single_segment = flags >> 5 & 1
        offset += 6 - single_segment + (0, 1, 2, 4)[flags & 3] + (single_segment, 2, 4, 8)[flags >> 6]
        block = 0
        while not block & 1:
            block = field(3, offset)
            if not block and not field(16, offset):
                raise damaged(name, f"it is blank at byte {offset:,}")
            offset += 3 + (1 if block >> 1 & 3 == 1 else block >> 3)
        offset += flags & 4
    field(0, offset)
    return offset
