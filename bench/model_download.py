"""Time and peak memory of fetching a model from S3, beside boto3's own transfer and Python's tarfile.

S3 is played by a file server on loopback, so the network is never the limit. It needs 6 GB of free disk.
"""

import gzip
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

BLOCK = 1 << 24
SMALL, LARGE = 1 << 28, 1 << 31
ETAG = '"0-1"'

SETUP = """
import os, re, sys, tarfile, time
from pathlib import Path
from prefect_training.sagemaker import aws, download, objects, settings
block = settings.Settings(role_arn="arn:aws:iam::123456789012:role/bench", output_uri="s3://bench")
cloud, key, folder = aws.Aws(block, aws.new_session()), sys.argv[1], Path(sys.argv[2])
s3, uri, file = cloud.client("s3"), f"s3://bench/{key}", folder / "archive"
start = time.perf_counter()
"""
REPORT = """
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
BOTO3 = "s3.download_file('bench', key, str(file))"
TRANSFER = "download.transfer(cloud, 'bench', {file: objects.objects_at(cloud, uri)[key]})"
TARFILE = f"{BOTO3}; tarfile.open(file).extractall(folder / 'model', filter='data')"
FETCH = "download.fetch(cloud, uri, folder / 'model')"

# The label, the code, the model's size, and how many times to run it.
CASES = [
    ("boto3's download_file", BOTO3, LARGE, 3),
    ("our transfer", TRANSFER, LARGE, 3),
    ("download_file, then tarfile", TARFILE, LARGE, 1),
    ("our transfer, check and unpacking", FETCH, LARGE, 1),
    ("the same", FETCH, SMALL, 1),
]


class S3(BaseHTTPRequestHandler):
    """Just enough for listing and ranged reads. moto would read the whole object for each range."""

    protocol_version = "HTTP/1.1"
    folder: Path

    def do_HEAD(self):
        self.answer(200, (self.folder / self.path.rpartition("/")[2]).stat().st_size)

    def do_GET(self):
        if listing := re.search(r"prefix=([^&]+)", self.path):
            size = (self.folder / listing[1]).stat().st_size
            entry = f"<Key>{listing[1]}</Key><Size>{size}</Size><ETag>{ETAG}</ETag>"
            body = f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>".encode()
            self.answer(200, len(body))
            self.wfile.write(body)
            return
        with open(self.folder / self.path.rpartition("/")[2], "rb") as file:
            size = os.fstat(file.fileno()).st_size
            first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
            start, end = int(first), min(int(last or size), size - 1)
            self.answer(206, end - start + 1, f"bytes {start}-{end}/{size}")
            self.connection.sendfile(file, start, end - start + 1)

    def answer(self, status, length, part=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", ETAG)
        if part:
            self.send_header("Content-Range", part)
        self.end_headers()

    def log_message(self, *_):
        pass


def write_model(path, size):
    """Random 32-bit weights, which compress as little as trained ones."""
    weights = np.random.default_rng(0).normal(0, 0.02, BLOCK // 4).astype("float32").tobytes()
    member = tarfile.TarInfo("model.pt")
    member.size = size
    # A gzip file may be many in a row, so the block is compressed only once.
    block = gzip.compress(weights, 6)
    with open(path, "wb") as file:
        file.write(gzip.compress(member.tobuf()))
        file.writelines([block] * (size // BLOCK))
        file.write(gzip.compress(bytes(2 * tarfile.BLOCKSIZE)))


def measure(code, size, scratch, env):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-c", SETUP + code + REPORT, f"{size}.tar.gz", folder]
    seconds, kilobytes = subprocess.check_output(command, env=env).split()
    if code in (TARFILE, FETCH):
        assert (folder / "model/model.pt").stat().st_size == size
    else:
        assert (folder / "archive").stat().st_size == (S3.folder / f"{size}.tar.gz").stat().st_size
    shutil.rmtree(folder)
    return float(seconds), int(kilobytes) / 1024


def main():
    with tempfile.TemporaryDirectory() as scratch, ThreadingHTTPServer(("127.0.0.1", 0), S3) as server:
        S3.folder = Path(scratch)
        for size in (SMALL, LARGE):
            write_model(S3.folder / f"{size}.tar.gz", size)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        runs = {case: [] for case in CASES}
        # In turns, so that a busy moment falls on all alike.
        for turn in range(max(case[3] for case in CASES)):
            for case in (case for case in CASES if turn < case[3]):
                runs[case].append(measure(case[1], case[2], scratch, env))
        server.shutdown()

    seconds = {case: statistics.median(time for time, _ in results) for case, results in runs.items()}
    print("| Case | Model | Seconds | Ratio to download_file | Peak memory |\n|---|---|---|---|---|")
    for case, results in runs.items():
        ratio = f"{seconds[case] / seconds[CASES[0]]:.2f}" if case[2] == LARGE else ""
        peak = max(memory for _, memory in results)
        print(f"| {case[0]} | {case[2] >> 20:,} MiB | {seconds[case]:.2f} | {ratio} | {peak:.0f} MiB |")


if __name__ == "__main__":
    main()
