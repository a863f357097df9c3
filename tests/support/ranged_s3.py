"""Just enough of S3 for large downloads. moto reads a whole object for each range, and never breaks off."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PIECE = 1 << 20


def etag(status):
    """As for an object that was uploaded in parts."""
    return f'"{status.st_ino:x}{status.st_mtime_ns:x}-2"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        s3, url = self.server, urlsplit(self.path)
        time.sleep(s3.latency())
        if "list-type" in url.query:
            self.list(parse_qs(url.query)["prefix"][0])
        else:
            self.get(unquote(url.path).split("/", 2)[2])

    do_HEAD = do_GET

    def get(self, key):
        s3 = self.server
        asked = s3.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        with open(s3.folder / key, "rb") as file:
            status = os.fstat(file.fileno())
            size, headers = status.st_size, {"ETag": etag(status)}
            if self.headers["If-Match"] not in (None, etag(status)):
                self.answer(412, 0, {})
                return
            start, end = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
            if asked:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
            elif self.headers["x-amz-checksum-mode"] == "ENABLED":
                headers |= s3.checksums.get(key, {})
            if self.command == "GET":
                s3.starts.append(start)
            self.answer(206 if asked else 200, end - start, headers)
            if self.command == "GET":
                self.send(file, start, end)

    def send(self, file, start, end):
        began = time.monotonic()
        for at in range(start, end, PIECE):
            count = min(PIECE, end - at)
            time.sleep(max(0, began + (at + count - start) / self.server.bytes_a_second - time.monotonic()))
            if self.server.breaks_at(at):
                self.close_connection = True
                return
            self.connection.sendfile(file, at, count)

    def list(self, prefix):
        folder = self.server.folder
        files = {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*") if path.is_file()}
        entries = [
            f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size><ETag>{etag(status)}</ETag></Contents>"
            for key, status in sorted(files.items())
            if key.startswith(prefix)
        ]
        body = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
        self.answer(200, len(body), {})
        self.wfile.write(body)

    def answer(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def ranged_s3(folder):
    """Serves a folder as any bucket. `starts` are the offsets that were asked for, `checksums` has headers by
    key, and `breaks_at(offset)` is asked before each mebibyte whether to drop the connection."""
    with Server(("127.0.0.1", 0), Handler) as s3:
        s3.folder, s3.starts, s3.checksums, s3.takes_ranges = folder, [], {}, True
        s3.latency, s3.bytes_a_second, s3.breaks_at = lambda: 0, float("inf"), lambda offset: False
        s3.url = f"http://127.0.0.1:{s3.server_port}"
        threading.Thread(target=s3.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield s3
        finally:
            s3.shutdown()
