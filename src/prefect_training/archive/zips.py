"""A zip reader that many threads can copy from at once. It also reads Deflate64, which `zipfile` cannot."""

from __future__ import annotations

import os
import re
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO

from prefect_training.archive.members import (
    CHUNK,
    FILE,
    FOLDER,
    NANOSECONDS,
    SYMLINK,
    UTF8_OR_CP437,
    BadArchive,
    Member,
    NeedsOption,
    cut_short,
    damaged,
    missing_library,
    read_reusing_memory,
    write_all,
)
from prefect_training.archive.safety import Limits

zlib: Any
try:
    from zlib_ng import zlib_ng as zlib
except ImportError:
    import zlib

END = struct.Struct("<4xHH2xHII2x")
END64 = struct.Struct("<4s12xII8xQQQ")
ENTRY = struct.Struct("<4sxB2xHHIIIIHHH4xII")
LOCAL = struct.Struct("<4s22xHH")
STORED, DEFLATE, DEFLATE64, BZIP2, LZMA = 0, 8, 9, 12, 14
UTF8_FLAG = 1 << 11
WRAP = 1 << 32
# Deflate shrinks nothing by more than this.
BEST_RATIO = 1032
UNIX_HOSTS = (3, 19)
IN_ZIP64 = 0xFFFFFFFF
USUAL_EXTRA = 128
LONGEST_LINK = 4096
# Common Chinese and Korean words, such as that for "pictures", are also UTF-8 for letters that make no word.
GBK_OR_UTF8 = rb"(?:[\0-\x7f]|[\xc2-\xdf][\xa1-\xbf])*"
ACCENTED_WORD = r"[A-Za-z][\xe0-\u017f]|[\xe0-\u017f][A-Za-z]"


def split_zip(name: str) -> BadArchive:
    return BadArchive(
        f"{name} is one part of a split zip. Join the parts first: `zip -s 0 NAME.zip --out whole.zip`."
    )


def decoded(raw: bytes, unicode_field: bytes | None, encoding: str = "utf-8") -> str:
    if unicode_field and unicode_field[5:] and unicode_field[1:5] == zlib.crc32(raw).to_bytes(4, "little"):
        return unicode_field[5:].decode()
    return raw.decode(encoding)


def wrapped_zip(name: str, how: str) -> BadArchive:
    return BadArchive(
        f"{name} cannot be read: {how}. Unless it is damaged, it holds a file over 4 GiB and lacks the Zip64 "
        "records for that, as zips from macOS's Finder do. Unpack it on a Mac with `ditto -x -k`, "
        "and pack it again with tar."
    )


@lru_cache(maxsize=4096)
def dos_time(stamp: int) -> int:
    day = (1980 + (stamp >> 25), stamp >> 21 & 15, stamp >> 16 & 31)
    return int(time.mktime((*day, stamp >> 11 & 31, stamp >> 5 & 63, (stamp & 31) * 2, 0, 0, -1)))


def extra_fields(data: bytes) -> dict[int, bytes]:
    fields, start = {}, 0
    while start + 4 <= len(data):
        tag, size = struct.unpack_from("<HH", data, start)
        fields[tag] = data[start + 4 : start + 4 + size]
        start += 4 + size
    return fields


def find_end(fd: int, size: int) -> int | None:
    """Where the record that closes a zip starts."""
    start = max(0, size - END.size - 0xFFFF)
    tail = os.pread(fd, size - start, start)
    found = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - END.size + 4))
    return None if found < 0 else start + found


class Zip:
    """A zip, listed from its central directory."""

    seekable = True

    def __init__(
        self, name: str, file: BinaryIO, limits: Limits, metadata_encoding: str | None = None
    ) -> None:
        self.name = name
        self.lenient = metadata_encoding == UTF8_OR_CP437
        self.encoding = None if self.lenient else metadata_encoding
        self.limits = limits
        self.fd = file.fileno()
        self.size = os.fstat(self.fd).st_size
        # The length of a self-extractor's program, if the index's offsets leave it out.
        self.prefix = 0
        # Whether offsets past 4 GiB were cut to 32 bits, and then where the last member listed ends.
        self.wraps, self.reached = False, 0

    def broken(self, how: str) -> BadArchive:
        return (wrapped_zip if self.wraps else damaged)(self.name, how)

    def decoded(self, raw: bytes, flags: int, unicode_field: bytes, from_unix: bool) -> str:
        is_marked = flags & UTF8_FLAG
        try:
            # Many tools write UTF-8 and leave the flag for it unset.
            path = decoded(raw, unicode_field, "utf-8" if is_marked else self.encoding or "utf-8")
        except UnicodeError:
            if self.lenient:
                return raw.decode("cp437")
            if is_marked:
                raise damaged(self.name, f"the name {raw!r} is marked as UTF-8 and is not") from None
            raise self.unknown_encoding(f"{raw!r} is not {self.encoding or 'utf-8'}") from None
        is_settled = raw.isascii() or is_marked or unicode_field or from_unix or self.encoding or self.lenient
        if not is_settled and re.fullmatch(GBK_OR_UTF8, raw) and not re.search(ACCENTED_WORD, path):
            raise self.unknown_encoding(f"{path!r} may be {raw.decode('gbk', 'replace')!r}")
        return path

    def unknown_encoding(self, doubt: str) -> BadArchive:
        return NeedsOption(
            f"{self.name} does not say how its names are encoded, and {doubt}. "
            "Unpack it with `prefect-training unarchive --metadata-encoding NAME` (in Python, "
            "metadata_encoding): gbk for Chinese Windows, cp932 for Japanese, cp949 for Korean, "
            "cp866 for Russian, cp437 or cp850 for Western, or utf-8."
        )

    def directory(self) -> tuple[int, int, int]:
        """Return the central directory's start, length and number of entries."""
        end = find_end(self.fd, self.size)
        if end is None:
            raise cut_short(self.name, "it starts as a zip, but the index at its end is missing")
        disk, first_disk, count, length, start = END.unpack(os.pread(self.fd, END.size, end))
        locator = os.pread(self.fd, 20, end - 20) if end >= 20 + END64.size else b""
        if locator.startswith(b"PK\6\7"):
            end -= 20 + END64.size
            magic, disk, first_disk, count, length, start = END64.unpack(os.pread(self.fd, END64.size, end))
            if magic != b"PK\6\6":
                raise damaged(self.name, "its zip64 index is not where it should be")
        elif end - length >= WRAP:
            self.wraps = True
        if disk or first_disk:
            raise split_zip(self.name)
        shift = end - length - start
        self.prefix = self.reached = shift % WRAP if self.wraps else shift
        # After the start of another zip, this is a member of one that was cut short.
        if shift < 0 or (self.prefix and os.pread(self.fd, 2, 0) == b"PK"):
            raise self.broken("its index is not where it should be, so bytes were lost or added")
        return end - length, length, count

    def members(self) -> Iterator[Member]:
        start, length, count = self.directory()
        self.limits.check(self.name, members=count, size=0)
        found = 0
        with open(self.fd, "rb", closefd=False) as index:
            index.seek(start)
            while length > 0:
                try:
                    member, used = self.read_entry(index)
                except struct.error:
                    raise self.broken(f"entry {found + 1} of its index is unreadable") from None
                length -= used
                found += 1
                yield member
        if self.wraps and start - self.reached >= WRAP:
            raise self.broken("its members' sizes do not add up to its own")
        # Writers without zip64 let the count wrap around or stick at its largest value.
        if length or count not in (found, found & 0xFFFF, min(found, 0xFFFF)):
            raise damaged(self.name, f"its index lists {found:,} members and should list {count:,}")

    def read_entry(self, index: BinaryIO) -> tuple[Member, int]:
        magic, host, flags, method, stamp, crc, stored, size, *lengths, attributes, offset = ENTRY.unpack(
            index.read(ENTRY.size)
        )
        if magic != b"PK\1\2":
            raise struct.error
        rest = index.read(sum(lengths))
        raw_name = rest[: lengths[0]]
        extra = extra_fields(rest[lengths[0] : lengths[0] + lengths[1]]) if lengths[1] else {}
        if 1 in extra:
            wide = (value for (value,) in struct.iter_unpack("<Q", extra[1][: len(extra[1]) & -8]))
            size, stored, offset = (next(wide, n) if n == IN_ZIP64 else n for n in (size, stored, offset))
        offset += self.prefix
        if self.wraps:  # Members lie in the index's order, so each is at the first place after the last.
            offset = self.reached + (offset - self.reached) % WRAP
            self.reached = offset + stored
        if offset + stored > self.size:
            raise struct.error
        times = extra.get(0x5455, b"")
        mtime = int.from_bytes(times[1:5], "little") if len(times) >= 5 and times[0] & 1 else dos_time(stamp)

        path = self.decoded(raw_name, flags, extra.get(0x7075, b""), host in UNIX_HOSTS)
        mode = attributes >> 16 if host in UNIX_HOSTS else 0
        if host not in UNIX_HOSTS:
            path = path.replace("\\", "/")
        if flags & 1:
            raise BadArchive(
                f"{self.name} is encrypted. Unpack it with `unzip`, which asks for the password."
            )
        if method not in (STORED, DEFLATE, DEFLATE64, BZIP2, LZMA):
            raise BadArchive(
                f"{self.name} packs {path!r} with zip method {method}, which is not supported. "
                "Pack it again with Deflate or with no compression."
            )
        kind = FOLDER if path.endswith("/") else SYMLINK if mode & 0o170000 == stat.S_IFLNK else FILE
        mode = mode or (0o777 if kind == FOLDER else 0o666)
        member = Member(
            path, kind, size, mode, mtime * NANOSECONDS, "", offset, (method, crc, stored, raw_name)
        )
        if kind != FILE:
            if size > LONGEST_LINK:
                raise struct.error
            link = b"".join(map(bytes, self.content(member))).decode("utf-8", "surrogateescape")
            member = member._replace(size=0, link=link)
        return member, ENTRY.size + len(rest)

    def load(self, member: Member) -> Member:
        return member

    def position(self, member: Member) -> int:
        return member.offset

    def copy(self, member: Member, output: int) -> None:
        for data in self.content(member):
            write_all(output, data)

    def content(self, member: Member) -> Iterator[bytes | memoryview]:
        method, expected_crc, stored, _ = member.detail
        chunks = self.stored_chunks(member)
        crc = size = 0
        for data in chunks if method == STORED else self.decompressed(member, chunks):
            size += len(data)
            if size > member.size:
                if method == DEFLATE and member.size < WRAP <= stored * BEST_RATIO:
                    raise wrapped_zip(self.name, f"{member.path!r} is larger than its index says")
                break
            crc = zlib.crc32(data, crc)
            yield data
        if size != member.size or crc != expected_crc:
            raise damaged(self.name, f"{member.path!r} does not match its size and checksum")

    def stored_chunks(self, member: Member) -> Iterator[memoryview]:
        _, _, left, raw_name = member.detail
        name_end = LOCAL.size + len(raw_name)
        # One read usually fetches the header and all of the content.
        first = read_reusing_memory(self.fd, name_end + USUAL_EXTRA + min(left, CHUNK), member.offset)
        if (
            bytes(first[:4]) != b"PK\3\4"
            or len(first) < name_end
            or not same_name(first[LOCAL.size : name_end], raw_name)
        ):
            raise self.broken(f"{member.path!r} is not where the index says")
        _, name_length, extra_length = LOCAL.unpack_from(first)
        start = LOCAL.size + name_length + extra_length
        data = first[start : start + left]
        offset = member.offset + start
        while True:
            yield data
            offset += len(data)
            left -= len(data)
            if not left:
                return
            data = read_reusing_memory(self.fd, min(left, CHUNK), offset)
            if not data:
                raise cut_short(self.name, f"it ends inside {member.path!r}")

    def decompressed(self, member: Member, chunks: Iterable[memoryview]) -> Iterator[bytes]:
        method = member.detail[0]
        try:
            if method == LZMA:
                yield from unpacked_lzma(chunks, member.size)
            else:
                yield from {DEFLATE: inflated, DEFLATE64: inflated64, BZIP2: bunzipped}[method](chunks)
        except ImportError:
            if method != DEFLATE64:
                raise
            raise missing_library(self.name, "Deflate64", "inflate64") from None
        except Exception as error:  # Each library has error types of its own.
            if getattr(error, "errno", None) or isinstance(error, (BadArchive, MemoryError)):
                raise
            raise damaged(self.name, f"{member.path!r} cannot be decompressed ({error})") from None


def same_name(local: memoryview, central: bytes) -> bool:
    return local == central or bytes(local).replace(b"\\", b"/") == central.replace(b"\\", b"/")


def inflated(chunks: Iterable[memoryview]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-15)
    for chunk in chunks:
        data = inflater.decompress(chunk, CHUNK)
        while data:
            yield data
            data = b"" if inflater.eof else inflater.decompress(inflater.unconsumed_tail, CHUNK)
        if inflater.eof:
            return


def inflated64(chunks: Iterable[memoryview]) -> Iterator[bytes]:
    import inflate64

    inflater = inflate64.Inflater()
    for chunk in chunks:
        # The library cannot limit its output, so small inputs keep a bomb's bursts small.
        for start in range(0, len(chunk), 2048):
            yield inflater.inflate(bytes(chunk[start : start + 2048]))


def bunzipped(chunks: Iterable[memoryview]) -> Iterator[bytes]:
    import bz2

    return drained(bz2.BZ2Decompressor(), chunks)


def unpacked_lzma(chunks: Iterable[memoryview], size: int) -> Iterator[bytes]:
    import lzma

    first = next(chunks := iter(chunks))
    properties, window = struct.unpack_from("<4xBI", first)
    # As a .lzma file of unknown length. A window larger than the content would only take memory.
    header = struct.pack("<BIq", properties, min(window, size), -1)
    for data in drained(lzma.LZMADecompressor(lzma.FORMAT_ALONE), chain([header, first[9:]], chunks)):
        yield data[:size]  # The end marker is optional, and without it the last bits decode to more.
        if (size := size - len(data)) <= 0:
            return


def drained(decompressor: Any, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    for chunk in chunks:
        yield decompressor.decompress(chunk, CHUNK)
        while not decompressor.eof and not decompressor.needs_input:
            yield decompressor.decompress(b"", CHUNK)
