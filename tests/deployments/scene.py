"""Light jobs whose starts and ends a test can see."""

from prefect_training import Job
from tests.support.processes import eventually, is_alive

PATIENCE = 300


class Scene:
    """Makes jobs that note their process id each time they run, and go on until they are released."""

    SCRIPT = """import os, pathlib, time
folder = pathlib.Path(os.environ["SCENE"])
with open(folder / "started", "a") as started:
    print(os.getpid(), file=started)
while not (folder / os.environ.get("UNTIL", "go")).exists():
    time.sleep(0.2)
"""

    def __init__(self, folder):
        self.folder = folder
        (folder / "source").mkdir(parents=True, exist_ok=True)
        (folder / "source/wait.py").write_text(self.SCRIPT)

    def job(self, name="wait", until="go"):
        env = {"SCENE": self.folder, "UNTIL": until}
        return Job(name=name, command=["python", self.folder / "source/wait.py"], env=env)

    def as_parameter(self):
        return self.job().as_written()

    def started(self):
        file = self.folder / "started"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def has_started(self, count):
        eventually(lambda: len(self.started()) >= count, PATIENCE)

    def alive(self):
        return [pid for pid in self.started() if is_alive(pid)]

    def release(self, name="go"):
        (self.folder / name).touch()
