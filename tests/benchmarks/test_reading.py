"""The copy format, the CSV, and forms of the tools' output that the real files lack."""

import json
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prefect_training import benchmarks
from prefect_training.benchmarks.table import save
from prefect_training.errors import InvalidInput
from tests.benchmarks.samples import copy_folder, copy_result, noisy_rates

pytestmark = pytest.mark.filterwarnings("error::prefect_training.benchmarks.BenchmarkWarning")
reusing_the_folder = settings(max_examples=60, suppress_health_check=list(HealthCheck))

NCCL = """\
# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid  11 on elm1 device  0 [0000:06:00] GPU
#  Rank  1 Group  0 Pid  12 on elm2 device  0 [0000:06:00] GPU
#   size   count   type  redop  root   time  algbw  busbw  #wrong   time  algbw  busbw  #wrong
#    (B) (elements)                    (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
    1024     128  float   none    -1elm1:11:11 [0] NCCL INFO Channel 00
elm2:12:12 [0] NCCL INFO Connected all rings
  20.48   0.05   0.03       0  10.24   0.10   0.05     N/A
    1024     256   half   none    -1  40.96   0.02   0.01       0  10.24   0.10   0.05     N/A
"""
P2P = """\
P2P Connectivity Matrix
     D\\D     0     1
     0\t     1     1
     1\t     1     1
Bidirectional P2P=Disabled Bandwidth Matrix (GB/s)
   D\\D     0      1
     0 900.10  11.50
     1  11.25 901.00
P2P=Enabled Latency (P2P Writes) Matrix (us)
   GPU     0      1
     0   1.10   2.20
     1   2.30   1.40

   CPU     0      1
     0   3.10   4.20
     1   4.30   3.40
"""
NVBANDWIDTH = """\
Running device_to_device_bidirectional_memcpy_read_ce.
memcpy CE GPU(row) <-> GPU(column) Read1 bandwidth (GB/s)
     0    1
 0   N/A  20.00
 1   21.00  N/A
memcpy CE GPU(row) <-> GPU(column) Total bandwidth (GB/s)
     0    1
 0   N/A  40.00
 1   42.00  N/A
Running one_to_all_write_ce.
memcpy CE GPU(column) -> All GPUs total bandwidth (GB/s)
     0    1
 0   30.00  31.00
"""
OSU = """\
# OSU MPI Multiple Bandwidth / Message Rate Test v7.4
# [ pairs: 2 ] [ window size: 64 ]
# Size                  MB/s        Messages/s
1                       2.50        2500000.00

# OSU MPI Non-blocking Barrier Latency Test v7.4
# Overall = Coll. Init + Compute + MPI_Test + MPI_Wait
       Overall(us)       Compute(us)    Pure Comm.(us)        Overlap(%)
              9.00              5.00              4.50             11.00
"""
CSV = """\
benchmark,unit,source,destination,size_bytes,value
copy,GB/s,0,1,1048576,1234.5
copy,GB/s,1,0,1024,N/A
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="results", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return benchmarks.read(tmp_path / name, **options)

    return read


def values(table, *columns):
    return table.dropna(subset="value").set_index(list(columns))["value"].to_dict()


def test_copy_throughput_follows_its_formula(read):
    table = read(copy_result([4e9, 6e9]), "copy-n0ton4-1gib-4e.json")
    assert values(table, "benchmark", "source", "destination", "size_bytes", "unit") == {
        ("copy 4e", "0", "4", 2**30, "GiB/s"): 16
    }
    assert read(copy_result([4e9, 6e9]), "copy-n0ton4-1gib-4e.json", batch_size=2)["value"].item() == 4
    assert read(copy_result([4e9, 6e9]), "copy-n0ton4-1GB.json")["value"].item() == 16 * 1e9 / 2**30


def test_copy_breakdown_is_per_element(read):
    table = read(copy_result([4e9, 6e9]), "copy-n0ton4-1gib-4e.json", breakdown=True)
    each = 5e8 / (2 * 8)
    expected = {"combined time": each, "submission time": each / 4, "completion time": each * 3 / 4}
    assert values(table, "metric") == {"throughput": 16, **expected}


def test_a_folder_with_missing_pairs_gives_the_right_values(tmp_path):
    rates = noisy_rates(16)
    rates[2, 5] = rates[11, 3] = np.nan
    table = benchmarks.read(copy_folder(tmp_path, rates), node_names=[f"elm{n}" for n in range(16)])
    expected = {(f"elm{s}", f"elm{d}"): rates[s, d] for s, d in np.argwhere(np.isfinite(rates))}
    assert values(table, "source", "destination") == pytest.approx(expected)
    with pytest.raises(InvalidInput, match="node 15 but only 2"):
        benchmarks.read(tmp_path, node_names=["a", "b"])


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("copy-n0ton1-1gib-4e.json", copy_result([1e9])[:50], "is corrupt"),
        ("copy-n0ton1-1gib-4e.json", '{"count": 1}', "is corrupt.*list"),
        ("copy-n0ton1-1gib-4e.json", copy_result([1e9, 0]), "thread 1 has a total time of 0"),
        ("copy-n0ton1-1gib-4e.json", json.dumps(json.loads(copy_result([1])) | {"count": 3}), "count of 3"),
        ("renamed.json", copy_result([1e9]), "name it like"),
        ("job.log", "", "is empty"),
        ("job.log", "Segmentation fault", "no known format"),
        ("job.log", NCCL[:-30], "row for 1024 bytes is incomplete"),
        ("job.log", NCCL.replace("0.01       0", "0.01       7"), "7 wrong values"),
        ("job.log", P2P[:-7], "row 1 of .* does not have 2 numbers"),
        ("job.log", NVBANDWIDTH + "Running host_to_all_memcpy_sm.\nASSERT", "gave no result"),
        ("job.log", '{"nvbandwidth": {"testcases": [{"name": "x", "status": "Error"}]}}', "x ended as Error"),
        ("job.log", OSU[:-20], "does not have 4 columns"),
        ("a.csv", CSV.replace("N/A", "fast"), "line 3: 'fast' is not a number"),
        ("a.csv", CSV.replace("N/A", "10²"), "line 3: '10²' is not a number"),
        ("a.csv", CSV.replace("1234.5", "1234,5"), "line 2: 7 cells"),
        ("a.csv", 'metric,value\nrate,"1,234"\n', "line 2: '1,234' could have a decimal mark"),
        ("a.csv", "metric,unit,value\nlatency,us,0\n", "latency of zero"),
        ("a.csv", "metric,value,format_version\nrate,1,2\n", "upgrade"),
    ],
    ids=lambda text: text[:24],
)
def test_what_cannot_be_used_is_named_and_the_rest_is_kept(tmp_path, name, content, problem):
    (tmp_path / "copy-n1ton0-1gib-4e.json").write_text(copy_result([4e9, 6e9]))
    (tmp_path / name).write_text(content)
    with pytest.warns(benchmarks.BenchmarkWarning, match=f"{name}: .*{problem}"):
        assert 16 in set(benchmarks.read(tmp_path)["value"])
    with pytest.raises(InvalidInput, match=f"{name}: .*{problem}"):
        benchmarks.read(tmp_path, strict=True)


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(InvalidInput, match=r"No benchmark results in .*\nThere are no files"):
        benchmarks.read(tmp_path)
    with pytest.raises(InvalidInput, match="There is no file or folder"):
        benchmarks.read(tmp_path / "typo")


def test_nccl_rows_survive_debug_messages_and_types_stay_apart(read):
    times = read(NCCL).query("metric == 'time out-of-place'")
    assert values(times, "benchmark") == {
        "nccl all_gather (float, 2 ranks)": 20.48,
        "nccl all_gather (half, 2 ranks)": 40.96,
    }


def test_a_whole_p2p_log(read):
    assert values(read(P2P).query("source == '0' and destination == '1'"), "metric", "unit") == {
        ("bandwidth", "GB/s"): 11.5,
        ("GPU latency", "us"): 2.2,
        ("CPU latency", "us"): 4.2,
    }


def test_nvbandwidth_tests_with_several_matrices_or_without_rows(read):
    assert values(read(NVBANDWIDTH).query("source == '1'"), "metric", "destination") == {
        ("read1 bandwidth", "0"): 21,
        ("total bandwidth", "0"): 42,
        ("total bandwidth", "all"): 31,
    }


def test_osu_rates_and_non_blocking_columns(read):
    assert values(read(OSU), "metric", "unit") == {
        ("bandwidth", "MB/s"): 2.5,
        ("message rate", "Messages/s"): 2.5e6,
        ("overall", "us"): 9,
        ("compute", "us"): 5,
        ("pure comm.", "us"): 4.5,
        ("overlap", "%"): 11,
    }


@pytest.mark.parametrize(("heading", "cells"), [("op", "sum"), ("", ""), ("op root", "sum 0"), ("root", "1")])
def test_the_oldest_nccl_header_has_times_in_milliseconds(read, heading, cells):
    table = read(
        f"#  bytes  N  type  {heading}  time  algbw  busbw  res  time  algbw  busbw  res\n"
        f"8000000  2000000  float  {cells}  2.000  4.00  6.00  0e+00  1.000  8.00  12.00  2e-07\n"
    )
    found = values(table, "metric", "unit")
    assert (found["time out-of-place", "ms"], found["bus bandwidth in-place", "GB/s"]) == (2, 12)


def osu_latency(*lines):
    return "\n".join(["# OSU MPI Latency Test", *lines])


OLD_HEADER, NEW_HEADER, CHAR = "# Size   Latency (us)", "# Size   Avg Latency(us)", "# Datatype: MPI_CHAR."


@pytest.mark.parametrize("before", [(OLD_HEADER,), (OLD_HEADER, CHAR), (CHAR, NEW_HEADER)])
@pytest.mark.parametrize("now", [(OLD_HEADER, CHAR), (CHAR, NEW_HEADER)])
def test_osu_logs_of_different_versions_are_compared(read, before, now):
    verdict = benchmarks.judge(read(osu_latency(*now, "8 3.00")), read(osu_latency(*before, "8 2.00")))
    assert verdict.regressions[["baseline", "value"]].to_numpy().tolist() == [[2, 3]]
    assert len(verdict.changes) == 1


def test_osu_on_gpus_compares_with_versions_that_do_not_name_the_buffers(read):
    def log(place, value):
        buffers = f"# Send Buffer on {place} ({place[0]}) and Receive Buffer on {place} ({place[0]})"
        return osu_latency(buffers, OLD_HEADER, CHAR, f"8 {value}\n")

    new, device, host = osu_latency(CHAR, NEW_HEADER, "8 3.00"), log("DEVICE", "2.00"), log("HOST", "1.00")
    for now, before, compared in [(new, device, 1), (device, new, 1), (device, host, 0)]:
        assert benchmarks.judge(read(now), read(before)).compared == compared
    for now, before in [(new, device + host), (device + host, new)]:
        assert benchmarks.judge(read(now), read(before)).compared == 0


@pytest.mark.parametrize(
    "rows",
    [
        ",,\N{FULLWIDTH HYPHEN-MINUS},\N{FULLWIDTH HYPHEN-MINUS}\nné,4,1,MB/s",
        ",\N{EN DASH},\N{EM DASH},\nné,4,1,MB/s",
        "né,4,1,\N{FULLWIDTH LATIN CAPITAL LETTER M}B\N{FULLWIDTH SOLIDUS}s",
        "ne\N{COMBINING ACUTE ACCENT},4,1,MB/s",
    ],
    ids=ascii,
)
def test_other_spellings_of_dashes_units_and_accents(read, rows):
    table = read(f"benchmark,size_bytes,value,unit\n{rows}\nné,8,2,MB/s\n")
    assert values(table, "benchmark", "unit", "size_bytes") == {("né", "MB/s", 4): 1, ("né", "MB/s", 8): 2}
    assert len(table) == 2


@pytest.mark.parametrize(
    "order", ["H C 1 F 2", "C H 1 F H 2", "H C 1 H F 2", "C H 1 F 2"], ids=lambda order: order
)
def test_each_osu_datatype_is_a_series(read, order):
    lines = {"H": OLD_HEADER, "C": CHAR, "F": "# Datatype: MPI_FLOAT.", "1": "8 1.00", "2": "8 2.00"}
    assert values(read(osu_latency(*map(lines.get, order.split()))), "benchmark", "run") == {
        ("OSU MPI Latency (MPI_CHAR)", 1): 1,
        ("OSU MPI Latency (MPI_FLOAT)", 1): 2,
    }


def test_interleaved_output_of_two_nodes_is_two_runs(read):
    log = "".join(f"0: {line}\n1: {line.replace('11.50', '7.50')}\n" for line in P2P.splitlines())
    rows = read(log).query("metric == 'bandwidth' and source == '0' and destination == '1'")
    assert values(rows, "run") == {1: 11.5, 2: 7.5}


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffNightly links;;;;;\r\n;;;;;\r\nBENCHMARK;Unit;Source;Destination;Size Bytes;Value\r\n"
        "copy;GB/s;0;1;1.048.576;1.234,5\r\n;;;;;\r\n\r\ncopy;gb/s;1;0;1.024;#N/A\r\nTotal;;;;;1.234,5\r\n",
        'sep=,\nbenchmark, src, dst, size, value, unit,\ncopy, 0.0, 1, 1 MiB, "1,234.50", GB/sec,\n'
        "copy, 1, 0, 1KiB, , GB/s,\n",
        CSV.replace(",", "\t").replace("1234.5", "1 234,5").encode("utf-16"),
        CSV.replace("value\n", "value\n,,,-,-,\n"),
        "benchmark,source,destination,size,value\n,,,[KiB],(GB/s)\ncopy,0,1,1024,1234.5\ncopy,1,0,1,N/A\n",
        CSV.translate({ord(character): ord(character) + 0xFEE0 for character in "0123456789."}),
    ],
    ids=["german excel", "typed", "unicode text", "row of dashes", "row of units", "full-width"],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, saved):
    clean = read(CSV)
    assert values(clean, "size_bytes") == {2**20: 1234.5}
    pd.testing.assert_frame_equal(read(saved), clean)


def test_a_csv_may_name_its_units_in_the_header_and_repeat_rows(read):
    table = read("From,To,Bandwidth (Gb/s),Latency [µs]\na,b,100,2\na,b,90,3\n".encode("cp1252"))
    assert values(table, "unit", "run") == {("Gbit/s", 1): 100, ("Gbit/s", 2): 90, ("us", 1): 2, ("us", 2): 3}


@reusing_the_folder
@given(
    name=st.from_regex(r"[=+@a-z][a-z ;,\"'ü=]{0,8}[0-9]", fullmatch=True),
    value=st.floats(1e-9, 1e12) | st.just(1.234),
)
def test_a_saved_table_comes_back_as_it_was(read, tmp_path, name, value):
    table = read(CSV).assign(benchmark=name, value=value)
    pd.testing.assert_frame_equal(benchmarks.read(save(table, tmp_path / "kept.csv")), table)


@reusing_the_folder
@given(sample=st.sampled_from([NCCL, P2P, NVBANDWIDTH, OSU, CSV, copy_result([1e9], 2)]), data=st.data())
def test_a_damaged_file_never_crashes_the_reader(read, sample, data):
    start = data.draw(st.integers(0, len(sample)))
    damaged = (
        sample[:start] + data.draw(st.text(max_size=3)) + sample[start + data.draw(st.integers(0, 90)) :]
    )
    with warnings.catch_warnings(action="ignore"), suppress(InvalidInput):
        table = read(damaged, "copy-n0ton1-1gib.json" if sample.startswith("{") else "log")
        assert np.isfinite(table["value"].dropna()).all()


def test_rccl_s_columns_about_the_algorithm_are_passed_over(read):
    log = (
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong algo proto nchannels\n"
    )
    log += "1024 256 float sum -1 20.48 0.05 0.03 0 10.24 0.10 0.06 0 RING LL128 32\n"
    assert list(read(log)["value"]) == [20.48, 0.05, 0.03, 10.24, 0.1, 0.06]


def test_a_cut_nccl_row_does_not_pass_its_root_off_as_a_time(read):
    log = NCCL.replace("-1  40.96", "1  40.96").removesuffix("N/A\n")
    with pytest.raises(InvalidInput, match="row for 1024 bytes is incomplete"):
        read(log, strict=True)


def test_nccl_cycles_under_one_header_are_runs(read):
    again = NCCL.splitlines(keepends=True)[-1].replace("40.96", "50.00")
    times = read(NCCL + again).query("metric == 'time out-of-place' and benchmark.str.contains('half')")
    assert values(times, "run") == {1: 40.96, 2: 50}


def test_mlc_s_non_temporal_writes_are_read(read):
    log = "Measuring Peak Injection Memory Bandwidths for the system\n"
    log += "ALL Reads        :\t 300.5\nAll NT writes    :\t 200.5\n1:1 Read-NT write:\t 100.5\n"
    expected = {"ALL Reads": 300.5, "All NT writes": 200.5, "1:1 Read-NT write": 100.5}
    assert values(read(log), "metric") == expected


@pytest.mark.parametrize("stamp", ["2026-03-01T09:15:02Z ", "Mar 01 09:15:02 ", "09:15:02  ", "[09:15:02] "])
def test_time_stamps_do_not_matter(read, stamp):
    stamped = "".join(stamp + line for line in P2P.splitlines(keepends=True))
    pd.testing.assert_frame_equal(read(stamped), read(P2P))


@pytest.mark.parametrize(
    ("heading", "scale"), [("Size (MiB)", 2**20), ("Message size [bytes]", 1), ("size_kb", 1000)]
)
def test_a_csv_s_size_heading_may_name_its_unit(read, heading, scale):
    table = read(f"test;{heading};Bandwidth (GB/s)\ncopy;1;2,5\ncopy;16;9,5\n")
    assert values(table, "size_bytes", "run") == {(scale, 1): 2.5, (16 * scale, 1): 9.5}
