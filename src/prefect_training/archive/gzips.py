"""Inflates gzip with the quickest library that is installed. All give the standard library's verdicts."""

from __future__ import annotations

import os
import resource
import weakref
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

from prefect_training.archive.threads import default_workers

# rapidgzip takes two to three times the processor time of zlib-ng, so it gains only on more cores than that.
FEWEST_CORES = 6
SMALLEST_SHARED = 64 << 20


def open_gzip(file: BinaryIO) -> Any:
    cores, size = default_workers(), os.fstat(file.fileno()).st_size
    # Under `ulimit -v`, rapidgzip's threads can crash the process.
    is_capped = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if cores >= FEWEST_CORES and size >= SMALLEST_SHARED and not is_capped:
        with suppress(ImportError):
            return ParallelGzip(file, size, cores)
    return serial_gzip(file)


def serial_gzip(file: BinaryIO) -> Any:
    for library in ("zlib_ng.gzip_ng", "isal.igzip"):
        with suppress(ImportError):
            return import_module(library).open(file)
    return import_module("gzip").open(file)


class ParallelGzip:
    """rapidgzip, for as long as all goes well.

    It takes a cut stream for a finished one, and zero padding for damage. So unless it ends at a trailer
    that gives the whole length, another library reads the stream again and has the last word.
    """

    def __init__(self, file: BinaryIO, size: int, cores: int) -> None:
        self.file, self.size = file, size
        rapidgzip = import_module("rapidgzip")
        # With the default chunks, the threads that read ahead let a bomb take over a gigabyte.
        self.parallel = rapidgzip.RapidgzipFile(file.fileno(), parallelization=cores, chunk_size=1 << 20)
        weakref.finalize(self, self.parallel.close)  # Left open, it aborts Python's exit.
        self.serial: Any = None
        self.offset = 0
        self.stated_length = int.from_bytes(os.pread(file.fileno(), 4, size - 4), "little")

    def read(self, size: int) -> Any:
        if self.serial is None:
            with suppress(ValueError, RuntimeError):
                data = self.parallel.read(size)
                reached, end = self.parallel.tell_compressed() // 8, self.offset + len(data)
                if len(data) == size or (reached, end % 2**32) == (self.size, self.stated_length):
                    self.file.seek(reached)  # Progress is read from there.
                    self.offset = end
                    return data
            self.parallel.close()
            self.file.seek(0)
            self.serial = serial_gzip(self.file)
            self.serial.seek(self.offset)
        return self.serial.read(size)
