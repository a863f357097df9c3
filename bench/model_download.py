"""Time and peak memory of fetching a large object from S3, beside boto3's threaded download.

S3 is played by a file server on loopback, which delays each answer and limits each connection. It needs 6 GB
of free disk. Usage: python bench/model_download.py [near] [far] [unlimited]
"""

import base64
import gzip
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np

BLOCK = 1 << 24
ROUNDS = 3

SETUP = """
import os, re, sys, tarfile, time
from pathlib import Path
from boto3.s3.transfer import TransferConfig
from prefect_training.archive import downloads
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
BOTO3_16 = "s3.download_file('bench', key, str(file), Config=TransferConfig(max_concurrency=16))"
ARCHIVE = "os.rename(downloads.s3_object(uri, s3).fetch(str(folder), lambda progress: None), file)"
TRANSFER = "download.transfer(cloud, 'bench', {file: objects.objects_at(cloud, uri)[key]})"
TARFILE = f"{BOTO3}; tarfile.open(file).extractall(folder / 'model', filter='data')"
FETCH = "download.fetch(cloud, uri, folder / 'model')"

# The label, the code, and whether the object has a checksum of the whole, which boto3 does not compare.
TRANSFERS = [
    ("boto3's download_file", BOTO3, False),
    ("the same with 16 threads", BOTO3_16, False),
    ("an archive for unarchive", ARCHIVE, False),
    ("a model", TRANSFER, False),
    ("a model with a CRC32", TRANSFER, True),
]
WHOLE = [("download_file, then tarfile", TARFILE, False), ("a model, checked and unpacked", FETCH, False)]
# The mean seconds until an answer, a connection's bytes a second, the model's size, and what is compared.
NETWORKS = {
    "near": (0.03, 85e6, 1 << 30, [TRANSFERS]),
    "far": (0.15, 10e6, 1 << 29, [TRANSFERS]),
    "unlimited": (0, float("inf"), 1 << 31, [[TRANSFERS[0], TRANSFERS[3]], WHOLE]),
}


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


def crc32_header(path):
    crc = 0
    with open(path, "rb") as file:
        while data := file.read(BLOCK):
            crc = zlib.crc32(data, crc)
    return {"x-amz-checksum-crc32": base64.b64encode(crc.to_bytes(4)).decode()}


def measure(code, model, size, env):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SETUP + code + REPORT, model.name, folder]
        seconds, kilobytes = subprocess.check_output(command, env=env).split()
        if code in (TARFILE, FETCH):
            assert Path(folder, "model/model.pt").stat().st_size == size
        else:
            assert Path(folder, "archive").stat().st_size == model.stat().st_size
    return float(seconds), int(kilobytes) / 1024


def compare(network, s3, env):
    latency, s3.bytes_a_second, size, groups = NETWORKS[network]
    # Some answers are several times as late as others.
    s3.latency = lambda: latency * (1 + random.expovariate(1)) / 2
    write_model(model := s3.folder / "model.tar.gz", size)
    checksums = {model.name: crc32_header(model)}
    for cases in groups:
        runs = {label: [] for label, _, _ in cases}
        # In turns, so that a busy moment falls on all alike.
        for label, code, has_checksum in cases * (1 if cases is WHOLE else ROUNDS):
            s3.checksums = checksums if has_checksum else {}
            runs[label].append(measure(code, model, size, env))
        seconds = {label: statistics.median(time for time, _ in results) for label, results in runs.items()}
        for label, results in runs.items():
            ratio, peak = seconds[label] / seconds[cases[0][0]], max(memory for _, memory in results)
            cells = f"{label} | {size >> 20:,} MiB | {seconds[label]:.2f} | {ratio:.2f} | {peak:.0f} MiB"
            print(f"| {network} | {cells} |", flush=True)


def main(networks):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.ranged_s3 import ranged_s3

    with tempfile.TemporaryDirectory() as scratch, ranged_s3(Path(scratch)) as s3:
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": s3.url,
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        print("| Network | Case | Model | Seconds | Ratio | Peak memory |\n|---|---|--:|--:|--:|--:|")
        for network in networks:
            compare(network, s3, env)


if __name__ == "__main__":
    main(sys.argv[1:] or NETWORKS)
