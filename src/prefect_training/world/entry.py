"""Runs an entry point in this process, much as `python FILE` or `python -m MODULE` would, or a program."""

from __future__ import annotations

import atexit
import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from prefect_training.errors import InvalidInput

SECONDS_TO_EXIT = 20
PYTHON = re.compile(r"python(\d+(\.\d+)?t?)?")


def prepare_program(words: list[str]) -> list[str]:
    """The words to run, in an environment where this Python and its console scripts are found first."""
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    os.environ["PYTHONUNBUFFERED"] = "1"
    return [sys.executable, *words[1:]] if words[0] in ("python", "python3") else words


def become(words: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would too.
        signal.signal(number, signal.SIG_DFL)
    with starting(words[0]):
        os.execvp(words[0], words)


@contextmanager
def starting(program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        import shutil

        if error.errno == errno.ENOEXEC or (error.errno == errno.ENOENT and shutil.which(program)):
            problem = "has no #! line that names an interpreter on this machine. Correct its first line"
        elif os.path.isfile(program) and not os.access(program, os.X_OK):
            problem = "is not executable. Put its interpreter before it (python, bash), or chmod +x it"
        elif error.errno != errno.ENOENT:
            problem = f"cannot be started: {error.strerror}. Correct the command"
        elif os.sep in program:
            problem = f"is not a file, seen from {os.getcwd()}. Give its path from the source folder"
        elif os.path.isfile(program):
            problem = f"is not on PATH. For the file of that name, write ./{program}"
        else:
            problem = "is not on PATH. Install it where the job runs, or give its path"
        raise InvalidInput(f"The program {program!r} {problem}.") from None


def split(entry: str) -> tuple[str, str]:
    """The file or module of `entry`, and its function if it names one."""
    target, colon, function = entry.rpartition(":")
    if os.path.isfile(entry) or not (colon and function.isidentifier()):
        target, function = entry, ""
    is_module = not target.endswith((".py", ".sh")) and all(part.isidentifier() for part in target.split("."))
    if not (is_module or os.path.isfile(target)):
        raise InvalidInput(
            f"The entry point {target!r} is not a file in {os.getcwd()}. "
            "Give a file, a module, or file.py:function, relative to the source folder."
        )
    return target, function


def run(entry: str, arguments: list[str], report: int | None = None) -> None:
    """`report` is a pipe to the launcher, which wants the traceback of a failure."""
    # Python drops its handlers while it shuts down, and a late warning would then kill a finished script.
    atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)
    try:
        _call(*split(entry), arguments)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        error.with_traceback(trace)
        if report is None or not _hand_over(error, report):
            sys.excepthook(type(error), error, trace)
        raise SystemExit(1) from None


def _call(target: str, function: str, arguments: list[str]) -> None:
    sys.argv = [target, *arguments]
    if target.endswith(".sh"):
        become(["bash", *sys.argv])
    if os.path.isfile(target):
        path = os.path.abspath(target)
        _look_first_in(os.path.dirname(os.path.realpath(path)))
        module = ModuleType(os.path.splitext(os.path.basename(path))[0] if function else "__main__")
        module.__file__ = path
        sys.modules[module.__name__] = module
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec", dont_inherit=True)
        exec(code, vars(module))
    else:
        import runpy
        from importlib import import_module

        _look_first_in(os.getcwd())
        if not function:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
            return
        module = import_module(target)
    if function:
        if not callable(called := getattr(module, function, None)):
            raise InvalidInput(f"{target} has no function {function!r}. Correct the entry point.")
        if type(status := called()) is int:
            raise SystemExit(status)


def _look_first_in(folder: str) -> None:
    """The working directory stays on the path, so a script in a subfolder can import from the root."""
    sys.path[:] = [folder, *(place or os.getcwd() for place in sys.path if place != folder)]


def _hand_over(error: Exception, report: int) -> bool:
    """Send the traceback to the launcher. True if it only echoes another rank's failure."""
    import threading
    import traceback

    from prefect_training.world.endings import is_echo

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    with open(report, "w", encoding="utf-8", errors="replace", closefd=False) as pipe:
        pipe.write(text)
    # A thread that never ends would keep this rank alive, and the others waiting.
    last_resort = threading.Timer(SECONDS_TO_EXIT, os._exit, [1])
    last_resort.daemon = True
    last_resort.start()
    return is_echo(text)
