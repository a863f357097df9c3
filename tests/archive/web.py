"""A web server on loopback that serves ranges, and can drop connections."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        data = site.files.get(self.path.partition("?")[0])
        site.logins.append(self.headers["Authorization"])
        if site.status or data is None:
            self.send_error(site.status or 404)
            return
        etag = f'"{hashlib.md5(data).hexdigest()}"'
        ranged = site.ranges and self.headers["Range"] and self.headers["If-Range"] in (None, etag)
        first, _, last = (self.headers["Range"][6:] if ranged else "0-").partition("-")
        start, end = int(first), int(last) + 1 if last else len(data)
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", etag)
        self.end_headers()
        if self.headers["Range"] != "bytes=0-0":
            site.starts.append(start)
            self.wfile.write(data[start:end][: site.drops.pop(0) if site.drops else None])

    def log_message(self, *_):
        pass


@contextmanager
def website(tls=None):
    """`drops` are the byte counts after which the next downloads break; `starts`, where each began."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        site.files, site.drops, site.starts, site.logins, site.status, site.ranges = {}, [], [], [], 0, True
        site.url = f"{'https' if tls else 'http'}://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
