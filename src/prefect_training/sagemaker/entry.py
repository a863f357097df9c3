"""What SageMaker's toolkit starts on each node: it unpacks the data, then runs the launcher.

A copy lies at the top of each bundle and runs on the container's Python, 3.9 or later.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

from prefect_training.errors import explained_exit

PROGRAM = "prefect_training_entry.py"
INSTRUCTIONS = "prefect_training_entry.json"
# With network isolation the toolkit cannot download the bundle, so it arrives as a channel.
CODE_CHANNEL = "prefect-training-code"


def data_in(folder: str, name: str, channel: dict[str, Any]) -> str:
    """Where the script finds a channel's data."""
    if not channel["archives"]:
        return os.path.join(folder, channel["file"]) if channel["file"] else folder
    from prefect_training.archive import unarchive

    # SageMaker mounts the job's volume on the temporary folder too.
    destination = os.path.join(tempfile.gettempdir(), "prefect-training-data", name)
    unpacked = unarchive([os.path.join(folder, archive) for archive in channel["archives"]], destination)
    print(*unpacked.warnings, unpacked, sep="\n", flush=True)
    # Beside a single archive there may be strangers that only share the start of its S3 key.
    for other in set() if channel["file"] else set(os.listdir(folder)) - set(channel["archives"]):
        with suppress(FileExistsError):
            os.symlink(os.path.join(folder, other), unpacked.path / other)
    return str(unpacked.path)


def main() -> None:
    env, code = os.environ, os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(code, INSTRUCTIONS), encoding="utf-8") as file:
        instructions = json.load(file)
    training = json.loads(env["SM_TRAINING_ENV"])
    channels = {
        name: data_in(training["channel_input_dirs"][name], name, channel)
        for name, channel in instructions["channels"].items()
    }
    env.update({f"SM_CHANNEL_{name.upper()}": location for name, location in channels.items()})
    env["SM_CHANNELS"] = json.dumps(sorted(channels), separators=(",", ":"))
    env["SM_TRAINING_ENV"] = json.dumps({**training, "channel_input_dirs": channels})

    checkpoints = os.path.join(os.path.dirname(env["SM_MODEL_DIR"]), "checkpoints")
    if instructions["trial"]:
        # A search has one checkpoint address, and no trial may resume from another's.
        checkpoints = os.path.join(checkpoints, training["job_name"])
    os.makedirs(checkpoints, exist_ok=True)
    env.setdefault("PREFECT_TRAINING_CHECKPOINT_DIR", checkpoints)
    env.setdefault("PREFECT_TRAINING_OUTPUT_DIR", env["SM_OUTPUT_DATA_DIR"])
    env.setdefault("PYTHONUNBUFFERED", "1")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [code, env.get("PYTHONPATH")]))

    launch = ["-m", "prefect_training.world.launch", "--processes", str(instructions["processes"])]
    sys.exit(run([sys.executable, *launch, instructions["entry"], *sys.argv[1:]]))


def run(command: list[str]) -> int:
    launcher = subprocess.Popen(command)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: launcher.send_signal(number))
    status = launcher.wait()
    # Or the toolkit's next line, which starts with a date, would add its digits to an unfinished `loss=0.5`.
    print(flush=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    with explained_exit():
        main()
