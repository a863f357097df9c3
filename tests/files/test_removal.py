from prefect_training.jobs.disk import DiskFiles


def test_only_what_lies_in_a_job_folder_is_removed_and_no_link_is_followed(tmp_path):
    outside, job = tmp_path / "outside", tmp_path / "work/jobs/job"
    for folder in (outside / "1.model", job / "1.model/read-only"):
        folder.mkdir(parents=True)
        (folder / "weights").write_text("12345")
    (job / "1.model/read-only").chmod(0o500)
    for link in (job / "1.model/link", job / "checkpoints", job.parent / "linked"):
        link.symlink_to(outside)
    ours = [f"{job}/1.model", f"{job}/checkpoints"]
    others = [
        f"{job.parent}/linked/1.model",
        f"{job}/../../../outside",
        f"{job}/..",
        str(job),
        f"{job}/absent",
    ]
    files = DiskFiles(str(tmp_path / "work"))
    assert files.sizes(others + ours) == [None] * len(others) + [5, 0]
    files.remove(others + ours)
    assert (list(job.iterdir()), (outside / "1.model/weights").read_text()) == ([], "12345")
