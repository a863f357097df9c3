"""Tiny packages, so that requirements can be installed with no index."""

import inspect
import zipfile
from pathlib import Path


def write_wheel(folder, name, version="1.0", needs=(), files=None, command=None):
    info = f"{name}-{version}.dist-info"
    facts = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print('loss=0.25')\n",
        f"{info}/METADATA": "\n".join([*facts, *(f"Requires-Dist: {need}" for need in needs), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{command} = {name}:main\n" if command else "",
        **(files or {}),
    }
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in contents.items():
            wheel.writestr(zipfile.ZipInfo(file), text)
        wheel.writestr(zipfile.ZipInfo(f"{info}/RECORD"), "".join(f"{file},,\n" for file in contents))
    return path


def write_project(folder, lab):
    """The package `slow`. Each build leaves a line in lab/builds, and lasts while lab/hold exists."""
    folder.mkdir(parents=True)
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "slow"\nversion = "1.0"\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        f"import time, zipfile\nfrom pathlib import Path\n{inspect.getsource(write_wheel)}\n"
        "def build_wheel(folder, *_, **__):\n"
        f"    print('built', file=open({str(lab / 'builds')!r}, 'a'), flush=True)\n"
        f"    while Path({str(lab / 'hold')!r}).exists(): time.sleep(0.1)\n"
        "    return write_wheel(folder, 'slow').name\n"
    )
