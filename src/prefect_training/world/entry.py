"""Runs an entry point in this process, much as `python FILE` or `python -m MODULE` would."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from types import ModuleType

from prefect_training.errors import InvalidInput

SECONDS_TO_EXIT = 20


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
        os.execvp("bash", ["bash", *sys.argv])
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
