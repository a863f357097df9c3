import pytest

from prefect_training import Job, cli
from prefect_training.blocks import LocalMachine
from tests.support.contract import run

pytestmark = pytest.mark.xdist_group("prefect")


def test_logs_lists_the_jobs_that_share_a_name_and_prints_the_newest(prefect_server, tmp_path, capsys):
    block = LocalMachine(work_dir=tmp_path)
    block.save("twins", overwrite=True)
    for key in ("older", "newer"):
        run(block.backend, Job(name="twin", command=["echo", f"from {key}"]), scope=key)

    def logs(job):
        capsys.readouterr()
        cli.main(["jobs", "logs", job, "--compute", "local-machine/twins"])
        return capsys.readouterr()

    log, note = logs("twin")
    words, _, older, newer = note.splitlines()
    assert log == "from newer\n"
    assert words.startswith(f"2 jobs match 'twin'. This is the log of the newest, {newer.split()[0]}.")
    assert "older" in older.split()
    assert logs(older.split()[0]) == ("from older\n", "")
