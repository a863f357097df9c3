"""A finished job, and files that change beside it."""

import os
import re

import pytest

from prefect_training import InvalidInput, RetryPolicy, StaleResult
from prefect_training.files.walk import MOST_LISTED
from prefect_training.local.backend import LocalBackend
from tests.support.contract import run


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/rows.csv").write_text("1,2")
    return tmp_path / "project"


@pytest.fixture
def rerun(tmp_path, counter):
    def what_changed(*ignored, **fields):
        job = counter.job(retry=RetryPolicy(ignore_changes=ignored), **fields)
        (result,) = run(lambda: LocalBackend(str(tmp_path / "work")), job)
        assert counter.runs() == 1
        return result.changed_since

    return what_changed


def test_a_note_among_the_data_is_named_and_the_advice_works(rerun, project):
    fields = {"source": project, "inputs": {"all": project}}
    rerun(**fields)
    (project / "NOTES.md").write_text("try a lower rate")
    words = "the data 'all' changed (NOTES.md was added), NOTES.md was added"
    with pytest.raises(StaleResult, match=rf'{re.escape(words)}.*add \["NOTES.md"\] to retry.ignore_changes'):
        rerun(**fields)
    assert rerun("NOTES.md", **fields) == words

    (project / "rows.csv").write_text("3,4")
    with pytest.raises(StaleResult, match=r"the data 'all' changed \(rows.csv changed\)"):
        rerun("NOTES.md", **fields)


def test_an_edited_note_in_the_source_can_be_ignored_or_left_out(rerun, project):
    (project / "NOTES.md").write_text("first")
    rerun(source=project)
    (project / "NOTES.md").write_text("second")
    with pytest.raises(StaleResult, match=r'NOTES.md changed.*add \["NOTES.md"\]'):
        rerun(source=project)
    assert rerun("*.md", source=project) == "NOTES.md changed"
    assert rerun(source=project, exclude=["*.md"]) == "NOTES.md is now left out"
    (project / "NOTES.md").unlink()
    with pytest.raises(StaleResult, match=r"NOTES\.md was removed"):
        rerun(source=project)


def test_keeping_data_out_of_the_snapshot_does_not_hide_its_changes(rerun, project):
    fields = {"source": project, "inputs": {"all": project}, "exclude": ["*.csv"]}
    rerun(**fields)
    (project / "rows.csv").write_text("3,4")
    with pytest.raises(StaleResult, match=r"rows\.csv changed"):
        rerun(**fields)


def test_small_data_is_compared_by_content_and_large_data_by_time(rerun, project, tmp_path):
    large = tmp_path / "large.bin"
    large.touch()
    os.truncate(large, 17 << 20)
    inputs = {"small": project, "large": large}
    rerun(inputs=inputs)
    os.utime(project / "rows.csv", (5, 5))
    assert rerun(inputs=inputs) == ""
    os.utime(large, (5, 5))
    with pytest.raises(StaleResult, match=r"since then the data 'large' changed\. .*reuse_changed\.$"):
        rerun("*", inputs=inputs)


def test_among_many_files_the_folder_is_named(rerun, project):
    (project / "images").mkdir()
    for number in range(MOST_LISTED + 1):
        (project / f"images/{number}.jpg").touch()
    rerun(inputs={"all": project})
    (project / "NOTES.md").touch()
    assert rerun("NOTES.md", inputs={"all": project}) == "the data 'all' changed (NOTES.md was added)"
    (project / "images/999.jpg").write_text("other")
    with pytest.raises(StaleResult, match=r"\(images/ changed\)"):
        rerun("NOTES.md", inputs={"all": project})


def test_a_released_fingerprint_has_no_listing_and_still_guards_the_data(rerun, project, tmp_path):
    rerun(inputs={"all": project})
    (listing,) = tmp_path.glob("work/fingerprints/*.files.json")
    listing.unlink()
    assert rerun(inputs={"all": project}) == ""
    (project / "rows.csv").write_text("3,4,5")
    with pytest.raises(StaleResult, match=r"the data 'all' changed\. "):
        rerun("*", inputs={"all": project})


def test_a_malformed_pattern_is_refused(rerun):
    with pytest.raises(InvalidInput, match=r"retry\.ignore_changes: .*\.gitignore"):
        rerun("a\\")
