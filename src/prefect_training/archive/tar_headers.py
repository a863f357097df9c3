"""Tar headers: V7, ustar, GNU and pax, with all four sparse forms.

`tarfile` takes several times as long per header, and takes a damaged header for the end of the archive.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

from prefect_training.archive.members import (
    FILE,
    FOLDER,
    HARD_LINK,
    NANOSECONDS,
    SPECIAL,
    SYMLINK,
    BadArchive,
    Member,
    cut_short,
    damaged,
)

BLOCK = 512
ZEROS = bytes(BLOCK)
RECORD = 20 * BLOCK
LONGEST_EXTENSION = 16 << 20
LONGEST_PADDING = 16 << 20
KINDS = {
    **dict.fromkeys(b"\x0007S", FILE),
    **dict.fromkeys(b"5D", FOLDER),
    **dict.fromkeys(b"346", SPECIAL),
    ord("1"): HARD_LINK,
    ord("2"): SYMLINK,
}

ReadAt = Callable[[int, int], bytes]  # (size, offset), as os.pread


def is_header(block: bytes) -> bool:
    if len(block) != BLOCK:
        return False
    try:
        stated = number(block[148:156])
    except ValueError:
        return False
    blanked = 8 * ord(" ") - sum(block[148:156])
    # The low half of Adler-32 is one plus the sum of the bytes, modulo 65521, and is far quicker than sum().
    if stated == (zlib.adler32(block) & 0xFFFF) - 1 + blanked:
        return True
    unsigned = sum(block) + blanked
    return stated in (unsigned, unsigned - 256 * sum(byte > 127 for byte in block))


def number(field: bytes) -> int:
    try:
        return int(field.rstrip(b"\0 "), 8)
    except ValueError:
        if field[0] == 0x80:
            return int.from_bytes(field[1:], "big")
        if field[0] == 0xFF:
            return int.from_bytes(field, "big", signed=True)
        return int(field.partition(b"\0")[0].strip() or b"0", 8)


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def pax_records(data: bytes) -> Iterator[tuple[str, str]]:
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if end <= space or data[end - 1 : end] != b"\n":
            raise ValueError("bad pax record")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield text(key), text(value)
        start = end


def pax_time(value: str) -> int:
    seconds, _, fraction = value.partition(".")
    if "e" in fraction.lower() or "e" in seconds.lower():
        return int(float(value) * NANOSECONDS)
    return int(seconds + fraction.ljust(9, "0")[:9])


class Headers:
    """Lists a tar's members, reading forward only."""

    def __init__(self, name: str, read_at: ReadAt) -> None:
        self.name = name
        self.read_at = read_at
        self.offset = 0

    def __iter__(self) -> Iterator[Member]:
        for_all: dict[str, str] = {}
        for_next: dict[str, str] = {}
        last = b""
        while True:
            start = self.offset
            block = self.read_at(BLOCK, start)
            if not is_header(block):
                self.check_end(block, last, expects_member=bool(for_next))
                return
            self.offset += BLOCK
            last = block
            try:
                if block[156] in b"LKxXgV":
                    self.read_extension(block, for_all if block[156] == ord("g") else for_next)
                    continue
                member, stored = self.member(block, {**for_all, **for_next} if for_all else for_next)
            except BadArchive:
                raise
            except (ValueError, KeyError, OverflowError):
                raise damaged(self.name, f"the header at byte {start:,} makes no sense") from None
            for_next = {}
            yield member
            self.offset += padded(stored)

    def take(self, size: int) -> bytes:
        data = self.read_at(size, self.offset)
        if len(data) < size:
            raise cut_short(self.name, "it ends inside a header")
        self.offset += padded(size)
        return data

    def read_extension(self, block: bytes, fields: dict[str, str]) -> None:
        size = number(block[124:136])
        if not 0 <= size <= LONGEST_EXTENSION or len(fields) > 10_000:
            raise ValueError("oversized extension")
        data = self.take(size)
        if block[156] in b"LK":
            fields["path" if block[156] == ord("L") else "linkpath"] = text(data)
        elif block[156] != ord("V"):
            sparse = []
            for key, value in pax_records(data):
                if key in ("GNU.sparse.offset", "GNU.sparse.numbytes"):
                    sparse.append(value)
                else:
                    fields[key] = value
            if sparse:
                fields["GNU.sparse.map"] = ",".join(sparse)

    def member(self, block: bytes, fields: dict[str, str]) -> tuple[Member, int]:
        """Return the member, and how many bytes of content follow."""
        path = text(block[:100])
        if block[345] and block[257:263] == b"ustar\0":
            path = f"{text(block[345:500])}/{path}"
        link = text(block[157:257]) if block[157] else ""
        stored = number(block[124:136])
        mtime_ns = number(block[136:148]) * NANOSECONDS
        if fields:
            path = fields.get("GNU.sparse.name") or fields.get("path") or path
            link = fields.get("linkpath") or link
            stored = int(fields.get("size") or stored)
            if fields.get("mtime"):
                mtime_ns = pax_time(fields["mtime"])
        if stored < 0 or abs(mtime_ns) >> 92:
            raise ValueError("out of range")
        if block[156] == ord("M"):
            raise BadArchive(f"{self.name} is one volume of a multi-volume tar. Unpack them with `tar -M`.")
        kind = KINDS.get(block[156], FILE)
        mode = number(block[100:108])
        if kind != FILE or path.endswith("/"):
            member = Member(path, FOLDER if kind == FILE else kind, 0, mode, mtime_ns, link, self.offset)
            return member, stored if kind == FILE or block[156] == ord("D") else 0
        size, extents = stored, None
        if block[156] == ord("S") or "GNU.sparse.size" in fields or "GNU.sparse.realsize" in fields:
            size, extents, stored = self.sparse_map(block, fields, stored)
        return Member(path, FILE, size, mode, mtime_ns, "", self.offset, extents), stored

    def sparse_map(
        self, block: bytes, fields: dict[str, str], stored: int
    ) -> tuple[int, list[tuple[int, int]], int]:
        """Return the file's real size, the (start, length) of each stored piece, and their total."""
        start = self.offset
        if block[156] == ord("S"):
            size, table, more = number(block[483:495]), bytearray(block[386:482]), block[482]
            while more and len(table) < LONGEST_EXTENSION:
                block = self.take(BLOCK)
                table += block[:504]
                more = block[504]
            numbers = [number(bytes(table[at : at + 12])) for at in range(0, len(table), 12)]
        elif "GNU.sparse.realsize" in fields:
            size, table = int(fields["GNU.sparse.realsize"]), bytearray(self.take(BLOCK))
            count, lines = 2 * int(table.partition(b"\n")[0]), table.count(b"\n")
            while lines <= count and len(table) < LONGEST_EXTENSION:
                block = self.take(BLOCK)
                table += block
                lines += block.count(b"\n")
            numbers = [int(line) for line in table.split(b"\n")[1 : count + 1]]
            stored -= self.offset - start
        else:
            size = int(fields["GNU.sparse.size"])
            numbers = [int(value) for value in fields["GNU.sparse.map"].split(",")]
        extents = [(at, length) for at, length in zip(numbers[::2], numbers[1::2]) if length]
        inside = size >= 0 and all(0 <= at < at + length <= size for at, length in extents)
        if not inside or sum(length for _, length in extents) != stored:
            raise ValueError("bad sparse map")
        return size, extents, stored

    def check_end(self, block: bytes, last: bytes, expects_member: bool) -> None:
        if len(block) < BLOCK:
            # Some tars from before POSIX wrote no end marker.
            if not block and last and last[257:262] != b"ustar" and not expects_member:
                return
            raise cut_short(self.name, "it ends before the marker that closes a tar")
        if block != ZEROS or expects_member:
            raise damaged(self.name, f"there is no valid header at byte {self.offset:,}")
        # Reading to the very end also makes a decompressor verify its checksum.
        rest = self.read_at(LONGEST_PADDING, self.offset + BLOCK)
        # Old tars leave stale bytes in the last record. More than that is a hole, or a second archive.
        blank = rest[:BLOCK] if len(rest) < RECORD else rest
        if len(rest) == LONGEST_PADDING or blank.count(0) != len(blank):
            raise damaged(self.name, f"it has blank blocks at byte {self.offset:,}, long before its end")
