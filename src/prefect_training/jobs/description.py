"""What all descriptions share: they are frozen, strict about field names, and can say what was written."""

import difflib
import os
import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetJsonSchemaHandler, model_validator

from prefect_training.jobs.forms import Schema, tidy_form


def _as_text(value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a NUL character cannot be passed to a program")
    return value


# Paths and numbers are welcome where text is wanted. Locations stay `str` because `Path` mangles `s3://`.
Text = Annotated[str, BeforeValidator(_as_text)]


def field_name(typed: object) -> str:
    return re.sub(r"[-\s]+", "_", str(typed).strip().lower())


def unknown_field(name: str, known: Collection[str]) -> ValueError:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
    return ValueError(f"unknown field {name!r}; {hint}")


class Lasting(BaseModel):
    """What an earlier release may have pickled, such as a job's handle or a result, without later fields."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        fresh = self.model_construct(**self.__dict__)
        self.__dict__.update(fresh.__dict__)
        if private := fresh.__pydantic_private__:
            object.__setattr__(self, "__pydantic_private__", private | (self.__pydantic_private__ or {}))


class Description(Lasting):
    """Work as a user writes it: in Python, a config or a run form."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    # Fields that can change without making this another piece of work.
    outside_identity: ClassVar[frozenset[str]] = frozenset()
    # Fields that lead the run form. The rest follow as they were declared.
    first_in_form: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Schema:
        return tidy_form(handler.resolve_ref_schema(handler(core_schema)), cls.first_in_form)

    @model_validator(mode="before")
    @classmethod
    def _match_field_names(cls, given: Any) -> Any:
        """`Max-Trials` is `max_trials`, and a field left blank in a form or a file is unset."""
        if not isinstance(given, dict):
            return given
        fields = {}
        for typed, value in given.items():
            name = field_name(typed)
            if name not in cls.model_fields:
                raise unknown_field(str(typed), cls.model_fields)
            if name in fields:
                raise ValueError(f"{name} is given twice; remove one")
            if value is not None:
                fields[name] = value
        return fields

    def as_written(self) -> dict[str, Any]:
        """The fields that make up the identity. Defaults are left out, so a new field changes no identity."""
        dumped = self.model_dump(mode="json", exclude_defaults=True, exclude=set(self.outside_identity))
        for name in dumped:
            if isinstance(value := getattr(self, name), Description):
                dumped[name] = value.as_written()
        return dumped
