import itertools
import subprocess
import sys

import pytest

from prefect_training.benchmarks import Measurement, measure
from prefect_training.training.bundle import source_bundle


@pytest.mark.parametrize("ranks", [2, 3, 8, 127])
def test_every_pair_meets_once_in_about_as_many_rounds_as_ranks(ranks):
    rounds = list(measure.rounds(ranks))
    assert len(rounds) <= ranks
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)
    met = sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs)
    assert met == list(itertools.combinations(range(ranks), 2))


def test_ranks_add_up_to_nodes():
    speeds = {("a:0", "b:0"): 1, ("a:1", "b:0"): 2, ("a:1", "b:1"): 9, ("a:0", "a:1"): 50, ("b:0", "a:0"): 4}
    rows = [measure.Row("copy", "bandwidth", "GB/s", 8, speed, 0, *ends) for ends, speed in speeds.items()]
    nodes = {(row.source, row.destination): row.value for row in measure.between_nodes(rows, "gloo")}
    assert nodes == {("a", "b"): 2, ("b", "a"): 4}


def test_the_program_travels_alone_and_loads_with_only_the_standard_library():
    assert list(source_bundle(Measurement().work()).files) == ["measure.py"]
    source = measure.__file__.removesuffix("prefect_training/benchmarks/measure.py")
    command = [sys.executable, "-S", "-c", "import prefect_training.benchmarks.measure"]
    subprocess.run(command, cwd=source, check=True)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"sizes": ["big"]}, "like 4096, 1MB or 64MiB"),
        ({"resources": {"gpus": 1}}, "nobody to copy to"),
        ({"command": ["a"], "script": "b.sh"}, "not both"),
    ],
)
def test_a_measurement_that_cannot_work_is_refused(fields, problem):
    with pytest.raises(ValueError, match=problem):
        Measurement(**fields)
