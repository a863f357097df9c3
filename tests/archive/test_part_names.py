"""More of the names that people give to `split`."""

import pytest

from prefect_training.archive import unarchive
from prefect_training.archive.parts import parts_among
from tests.archive.making import contents
from tests.archive.test_parts import FILES, split


@pytest.mark.parametrize("suffixes", [".0 .1 .2", ".a .b .c", ".chunk00 .chunk01", ".split-aa .split-ab"])
def test_they_are_read_as_one(suffixes, tmp_path):
    parts = split(tmp_path / "in", "data.tar.gz", suffixes.split())
    assert contents(unarchive(parts[-1], tmp_path / "out").path) == FILES


def test_one_character_counts_only_from_the_start_of_a_series():
    assert parts_among([*(f"a.tar.{n}" for n in range(1, 12)), "a.tbz2", "a.tar.z", "a.zips"]) == {}
