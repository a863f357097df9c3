"""Reading descriptions from YAML files, with errors that name the field."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import Scanner

from prefect_training.errors import InvalidInput
from prefect_training.jobs.description import field_name

Described = TypeVar("Described", bound=BaseModel)

LARGEST = 10**6
DEEPEST = 50
_TOO_LARGE = f"is over the limit of {LARGEST // 10**6} MB for a config"
_TOO_DEEP = f"is nested more than {DEEPEST} levels deep, which is the limit for a config"


class _Constructor(SafeConstructor):
    """A value that looks like a date stays text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Scanner(Scanner):
    """It reads far ahead of the depth check, and ever more slowly with each open bracket."""

    def fetch_flow_collection_start(self, *arguments: Any, **named: Any) -> None:
        if self.flow_level > DEEPEST:
            raise MaxDepthExceededError
        super().fetch_flow_collection_start(*arguments, **named)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """YAML 1.2, in which `1e-3` is a number and `11:00:00` and `no` are text. JSON is YAML too."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Scanner = _Constructor, _Scanner
    yaml.max_depth = DEEPEST
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise InvalidInput(f"{path} {_TOO_LARGE}. Check that it is the right file.")
        if root := yaml.compose(data):
            _check_aliases(path, root)
        fields = root and yaml.constructor.construct_document(root)
    except InvalidInput:
        raise
    except MaxDepthExceededError:
        raise InvalidInput(f"{path} {_TOO_DEEP}. Flatten it.") from None
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces, and put regular expressions and values with braces in single quotes."
        if "\N{NO-BREAK SPACE}".encode() in data:
            advice = "It has no-break spaces, as text from a web page does. Replace them with plain ones."
        raise InvalidInput(f"{path}{line} is not valid YAML: {error.problem}. {advice}") from None
    except (YAMLError, ValueError) as error:
        raise InvalidInput(
            f"{path} is not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    except (TypeError, KeyError, AssertionError) as error:  # The parser lets these out as they are.
        raise InvalidInput(
            f"{path} has a key, a tag or a version that cannot be read ({error}). "
            "Put values with braces or `!!` in single quotes."
        ) from None
    if not isinstance(fields, dict):
        raise InvalidInput(f"{path} holds no settings. Write them as `name: value` lines.")
    return {field_name(name): value for name, value in fields.items()}


def _check_aliases(path: str | Path, root: Node) -> None:
    """Measure the document as if its aliases were written out, which the parser has no limit for."""
    level, size = Counter([root]), 0
    for _ in range(DEEPEST):
        below: Counter[Node] = Counter()
        for node, uses in level.items():
            if isinstance(node, ScalarNode):
                size += uses * len(node.value)
                continue
            for child in chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value:
                below[child] += uses
        level, size = below, size + below.total()
    if level or size > LARGEST:
        limit = _TOO_DEEP if level else _TOO_LARGE
        raise InvalidInput(f"With its aliases (*name) written out, {path} {limit}. Use fewer of them.")


def validated(kind: type[Described], fields: Mapping[str, Any], origin: str) -> Described:
    """Build a description or a block. `origin` says where the fields came from, for the error."""
    try:
        return kind.model_validate(dict(fields))
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            words = "this field is missing" if problem["type"] == "missing" else problem["msg"]
            problems.append(f"{where + ': ' if where else ''}{words.removeprefix('Value error, ')}")
        raise InvalidInput(f"{origin}: " + "\n  ".join(problems)) from None


def located_in(config: str | Path, program: Any) -> Any:
    """A program's fields, with relative paths starting from the config file's folder."""
    if not isinstance(program, dict):
        return program
    folder = Path(config).expanduser().absolute().parent
    return {**program, "base_dir": str(folder / Path(str(program.get("base_dir") or "")).expanduser())}
