"""How soon the demo's first trial starts with no server set, beside the time of an empty Prefect flow."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
DEMO = Path(__file__).parents[1] / "flows" / "hpo.py"
EMPTY = "from prefect import flow\n\n\n@flow\ndef empty():\n    pass\n\n\nempty()\n"


def start(script: Path, home: Path) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
        "DO_NOT_TRACK": "1",
    }
    with open(home.parent / "log", "wb") as log:
        return subprocess.Popen([sys.executable, script], env=env, cwd=home.parent, stdout=log, stderr=log)


def empty_flow(home: Path) -> float:
    (script := home.parent / "empty.py").write_text(EMPTY)
    started = time.perf_counter()
    assert start(script, home).wait() == 0, (home.parent / "log").read_text()
    return time.perf_counter() - started


def first_trial(home: Path) -> float:
    def trials() -> int:
        return len(list(home.glob("training/jobs/*-trial-*/1.start")))

    before, started = trials(), time.perf_counter()
    demo = start(DEMO, home)
    while trials() == before:
        assert demo.poll() is None, (home.parent / "log").read_text()
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    demo.send_signal(signal.SIGINT)
    demo.wait()
    return seconds


def main() -> None:
    # A shell's `&` ignores Ctrl-C, and the demo would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    times: dict[str, list[tuple[float, float]]] = {"New": [], "Used once": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for pairs in times.values():
                pairs.append((empty_flow(Path(folder, "peer")), first_trial(Path(folder, "ours"))))
    print("| Prefect home | Empty flow (s) | First trial (s) | Ratio |", "|---|--:|--:|--:|", sep="\n")
    for home, pairs in times.items():
        peer, ours = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {home} | {peer:.1f} | {ours:.1f} | {ours / peer:.2f} |")


if __name__ == "__main__":
    main()
