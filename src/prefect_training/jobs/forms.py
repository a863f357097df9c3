"""Shaping JSON schemas so that Prefect's UI draws forms that a person can fill in."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, GetJsonSchemaHandler

Schema = dict[str, Any]

_NULL = {"type": "null", "title": "Not set"}
_TAB_TITLES = {
    "string": "Text",
    "integer": "Number",
    "number": "Number",
    "array": "List",
    "object": "In the JSON view",
    "null": "Not set",
}


def form_field(*, title: str, description: str | None = None) -> Any:
    """For a flow's parameter, in place of `Field`, whose title Prefect replaces with the parameter's name."""
    field = Field(description=description, json_schema_extra={"title": title})
    field.metadata.append(_NamedTabs())
    return field


def tidy_form(form: Schema, first: Sequence[str] = ()) -> Schema:
    """Make each optional field one plain box, and put the fields in order, starting with `first`."""
    fields = form.get("properties", {})
    for position, name in enumerate(dict.fromkeys([*first, *fields])):
        field = fields[name]
        _name_tabs(field)
        _unwrap_optional(field)
        if field.get("type") == "object":
            # The UI offers a JSON editor, and the models take shorthands that a schema would refuse.
            field.pop("additionalProperties", None)
        field["position"] = position
    return form


def block_form(form: Schema, first: Sequence[str] = ()) -> Schema:
    """The UI draws a block's form before it has the saved values, and whatever a field fills in by itself
    then replaces them. So no field has a default, and no JSON editor is drawn until it has a value."""
    for field in tidy_form(form, first).get("properties", {}).values():
        if default := field.pop("default", None):
            field["description"] = f"{field.get('description', '')} {default} if unset.".lstrip()
        if field.get("type") == "object":
            # Not `anyOf`, which would cost the older UI its editor. A tab has one only by way of `allOf`.
            field["oneOf"] = [
                {"title": "Current", "type": "object", "properties": {}, "maxProperties": 0},
                {"title": "New JSON", "type": "object", "allOf": [{"minProperties": 1}]},
            ]
    return form


def _name_tabs(field: Schema) -> None:
    """The UI shows a tab for each alternative, by default under Python's name for the type."""
    tabs = field.get("anyOf", ())
    if [tab.get("type") for tab in tabs] == ["object", "null"]:
        # A mapping gets no editor in a tab, but a field without a type does.
        del field["anyOf"]
    for tab in tabs:
        if "title" not in tab and tab.get("type") in _TAB_TITLES:
            tab["title"] = _TAB_TITLES[tab["type"]]


def _unwrap_optional(field: Schema) -> None:
    """Prefect's server takes null for any field that has a type and no default, and is not required."""
    match field.get("anyOf"):
        case [{"type": str()} as value, null] if null == _NULL and "enum" not in value:
            if field.get("default", "required") is None:
                del field["anyOf"], field["default"]
                field.update(value | field)


class _NamedTabs:
    """An annotation that gives each form of a union a title of its own."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Schema:
        field = handler(core_schema)
        _name_tabs(field)
        match field.get("anyOf"):
            case [{"$ref": _} as tab, {"type": "null"}] if "required" in (
                model := handler.resolve_ref_schema(tab)
            ):
                # Otherwise a refusal says only that no tab fits, and not which field was left empty.
                field["required"] = list(model["required"])
        return field
