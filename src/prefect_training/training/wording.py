"""What a training runs, in words for someone who has yet to start it."""

import re
import shlex
from collections.abc import Mapping, Sequence

from prefect_training.training.description import Training
from prefect_training.training.placeholders import braced_in


def describe_program(training: Training, choices: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """`choices` holds the values that a search may give to some parameters."""
    what = training.command if isinstance(training.command, str) else shlex.join(training.words)
    wanted = training.requirements
    facts = {
        "Command"
        if training.command
        else "Script": f"{what.strip() or training.script} in {training.source_folder()}",
        "Requirements": wanted if isinstance(wanted, str) else ", ".join(wanted or ()),
        "Note": "\n".join(_cautions(training, choices)),
    }
    return {title: words for title, words in facts.items() if words}


def _cautions(training: Training, choices: Mapping[str, Sequence[object]]) -> list[str]:
    """What is allowed, but seldom meant."""
    values = {**{name: [value] for name, value in training.hyperparameters.items()}, **choices}
    switches = [name for name, given in values.items() if any(value is False for value in given)]
    variables = re.findall(r"\$\{?([A-Z][A-Z0-9_]+)", " ".join(training.words))
    notes = []
    if switches and training.style == "sagemaker":
        notes.append(
            f"{switches[0]}: false is passed as the word False, which turns a store_true switch on. "
            "If it is one, set arg_style: flags."
        )
    if training.command and "model_dir" not in braced_in(
        [training.words, training.env, training.hyperparameters]
    ):
        notes.append(
            "Nothing names {model_dir}, so a model is fetched only if the script reads $SM_MODEL_DIR."
        )
    notes += [
        f"{{{name}}} stands only inside a longer text, yet it keeps {name[7:]} out of {{args}}. "
        "If the script needs it as an argument, write that into the command."
        for name in _only_mentioned(training)
    ]
    if variables and "-c" not in training.words:
        notes.append(f"No shell reads the command, so ${variables[0]} is passed as it is written.")
    return notes


def _only_mentioned(training: Training) -> list[str]:
    texts = [*training.words, *training.env.values()] if training.command and training.style != "none" else []
    return [
        name
        for name in dict.fromkeys(braced_in(texts))
        if name.startswith("params.")
        and not re.search(rf"[\s=]\{{{re.escape(name)}\}}\s", f" {' '.join(texts)} ")
    ]
