"""What a job runs, in the one form that every back end starts. Runs inside jobs, on Python 3.9's standard
library, since on SageMaker only the job knows its folders and its sampled parameters."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prefect_training.training import script_mode
from prefect_training.training.arguments import STYLES
from prefect_training.training.placeholders import braced_in, filled

ARGS = "{args}"


class Places(NamedTuple):
    """Where one attempt finds and leaves things, on the machine that runs it."""

    model_dir: str
    output_dir: str
    checkpoint_dir: str
    params_file: str
    data: Mapping[str, str]


class Process(NamedTuple):
    """A launch with nothing left to fill in."""

    # The user's program and its arguments.
    argv: list[str]
    env: dict[str, str]
    # Arguments for Python that start `argv` as each node's ranks. Empty for a `Job`.
    launcher: list[str]
    # Contents by path, to be written first.
    files: dict[str, str]


@dataclass(frozen=True)
class Launch:
    """A `Job` or a `Training` as plain data, with its placeholders still in it."""

    words: Sequence[str]
    env: Mapping[str, str]
    # The options of `world.launch`. None for a `Job`, whose words are run as they are.
    ranks: Sequence[str] | None = None
    has_placeholders: bool = False
    style: str = "none"
    params: Mapping[str, Any] = field(default_factory=dict)
    # Which of `params` a search chose. They are passed on unread.
    sampled: Sequence[str] = ()
    trial: int = 0
    seed: int = 0
    # The metrics that the job itself reads and repeats in its log: `Metric`'s fields, by name.
    relayed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def at(self, places: Places) -> Process:
        env = {
            "PREFECT_TRAINING_OUTPUT_DIR": places.output_dir,
            "PREFECT_TRAINING_CHECKPOINT_DIR": places.checkpoint_dir,
        }
        if self.ranks is None:
            env |= {f"PREFECT_TRAINING_INPUT_{name.upper()}": at for name, at in places.data.items()}
            return Process(list(self.words), {**env, **self.env}, [], {})
        text = STYLES[self.style].text
        known: dict[str, Any] = {**places._asdict(), "trial": self.trial, "seed": self.seed}
        known |= {f"data.{name}": at for name, at in known.pop("data").items()}
        params = self._filled_params(known)
        known |= _as_placeholders(params)
        env |= script_mode.environment(params, places.data, places.model_dir, places.output_dir)
        files = {}
        if self.has_placeholders:
            argv = self._filled_words(params, known)
            env |= {name: text(filled(value, known, text)) for name, value in self.env.items()}
            if "params_file" in braced_in([self.words, self.env, self.params]):
                files[places.params_file] = json.dumps(params)
        else:
            argv = [*self.words, *STYLES[self.style].arguments(params)]
            env |= self.env
        return Process(argv, env, [*self._launcher(known), *self.ranks], files)

    def _filled_params(self, known: Mapping[str, Any]) -> dict[str, Any]:
        if not self.has_placeholders:
            return dict(self.params)
        text = STYLES[self.style].text
        # Twice over the originals, so that a value may name another that holds a folder.
        params = dict(self.params)
        for _ in range(2):
            known = {**known, **_as_placeholders(params)}
            params = {n: v if n in self.sampled else filled(v, known, text) for n, v in self.params.items()}
        return params

    def _filled_words(self, params: Mapping[str, Any], known: Mapping[str, Any]) -> list[str]:
        style = STYLES[self.style]
        named = set(braced_in([self.words, self.env]))
        # `learning_rate: "{params.lr}"` passes lr on, while `name: "run-{params.lr}"` only mentions it.
        named |= {v[1:-1] for v in self.params.values() if isinstance(v, str) and v[:1] + v[-1:] == "{}"}
        rest = style.arguments({n: value for n, value in params.items() if f"params.{n}" not in named})
        argv = []
        for word in self.words if ARGS in self.words else [*self.words, ARGS]:
            # A value that the user has quoted or built for Hydra is theirs to get right.
            assigns = re.fullmatch(r"([\w+~./@-]+)=((?:[\w./-]|\{[\w.+~/@-]+\})+)", word)
            if word == ARGS:
                argv += rest
            elif assigns and any(braced_in(word)):
                argv.append(style.assignment(assigns[1], filled(assigns[2], known, style.text)))
            else:
                argv.append(style.text(filled(word, known, style.text, typed=True)))
        return argv

    def _launcher(self, known: Mapping[str, Any]) -> list[str]:
        if not self.relayed:
            return ["-m", "prefect_training.world.launch"]
        literal = {name: glob.escape(STYLES[self.style].text(value)) for name, value in known.items()}
        metrics = {
            name: {key: filled(part, literal, str) if key == "file" else part for key, part in metric.items()}
            for name, metric in self.relayed.items()
        }
        return ["-m", "prefect_training.training.relay", json.dumps(metrics)]


def _as_placeholders(params: Mapping[str, Any]) -> dict[str, Any]:
    return {f"params.{name}": value for name, value in params.items()}
