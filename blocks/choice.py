"""Turning a flow's `compute` parameter into a block."""

from typing import Annotated, Any, cast

from prefect.blocks.core import Block
from pydantic import BeforeValidator, GetJsonSchemaHandler

from prefect_training.blocks.compute import Compute
from prefect_training.blocks.compute import compute_kinds as compute_kinds
from prefect_training.blocks.loading import explain_picked_blocks, why_not_loaded
from prefect_training.blocks.local import LocalMachine
from prefect_training.errors import InvalidInput
from prefect_training.jobs.config import validated
from prefect_training.jobs.forms import Schema, form_field

explain_picked_blocks()


def from_fields(given: Any) -> Any:
    """A block that was passed as an object comes back from the server as its fields."""
    if not isinstance(given, dict):
        return given
    if len(given) == 1 and isinstance(picked := next(iter(given.values())), Compute):
        # From a picker, whose reference Prefect has loaded by now.
        return picked
    if given.keys() & compute_kinds():
        raise ValueError("no block was picked; pick a saved one, or add one with the picker's Add button")
    if saved_id := given.get("_block_document_id"):
        # The saved block has the secrets; the fields have asterisks.
        try:
            return Block.load_from_ref(saved_id)
        except (ValueError, RuntimeError) as error:
            raise ValueError(why_not_loaded(error) or str(error)) from None
    if (kind := compute_kinds().get(given.get("block_type_slug", ""))) is None:
        raise ValueError(
            f"name a saved block as slug/name, or add a block_type_slug: {', '.join(compute_kinds())}"
        )
    return validated(kind, given, "compute")


def _picker(slug: str, kind: type[Compute]) -> Schema:
    """The reference goes under its slug: from a bare one, "Copy to new run" cannot tell which tab to open."""
    # The default fits no tab's schema, so an empty picker is refused and starts no run somewhere else.
    saved = {"title": "Saved block", "type": "object", "block_type_slug": slug, "default": None}
    # The older UI, which links in logs still open, reads only this spelling inside a tab.
    saved["blockTypeSlug"] = slug
    return {
        "title": kind.get_block_type_name(),
        "type": "object",
        "properties": {slug: saved},
        "required": [slug],
    }


class _Tabs:
    """An annotation that draws `compute` as a tab for each kind of block."""

    def __init__(self, unset: str, meaning: str) -> None:
        self._unset = {"title": unset, "type": "null", "description": meaning}

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Schema:
        from_code = {
            "title": "From code",
            "type": "object",
            "description": "A block's fields or a reference to it, from a program. See the JSON view.",
            "propertyNames": {"not": {"enum": list(compute_kinds())}},
        }
        return {
            "anyOf": [
                dict(self._unset),
                *(_picker(slug, kind) for slug, kind in compute_kinds().items()),
                {"title": "By name", "type": "string", "description": "Such as slurm-cluster/NAME."},
                from_code,
            ]
        }


ComputeChoice = Annotated[
    Compute | str | None,
    BeforeValidator(from_fields),
    _Tabs("Worker", "The machine that runs the flow."),
    form_field(title="Compute", description="Where the jobs run."),
]
OverflowChoice = Annotated[
    Compute | str | None,
    BeforeValidator(from_fields),
    _Tabs("None", "Trials wait for their turn."),
    form_field(title="Overflow", description="Where trials go that have waited too long."),
]


def name_compute(choice: Compute | str | None) -> str:
    """What a person calls it; empty for the default."""
    if isinstance(choice, Compute):
        return choice._block_document_name or choice.get_block_type_name()
    return (choice or "").strip().rpartition("/")[2]


def load_compute(choice: Compute | str | None, client: Any = None, *, field: str = "compute") -> Compute:
    """`field` is what a refusal calls the choice."""
    if isinstance(choice, Compute):
        return choice
    slug, _, name = (choice or "").strip().lower().partition("/")
    if slug in ("", "local", "local-machine") and not name:
        return LocalMachine()
    if slug not in compute_kinds() or not name:
        forms = ", ".join(f"{slug}/NAME" for slug in compute_kinds())
        raise InvalidInput(f"{field}: {choice!r} does not name a block. Write one of {forms}.")
    kind = compute_kinds()[slug]
    try:
        return cast(Compute, kind.load(name, client=client))
    except RuntimeError as error:
        if why := why_not_loaded(error):
            raise InvalidInput(f"{field}: {why}") from None
        raise
    except ValueError:
        raise InvalidInput(
            f"{field}: there is no saved block {slug}/{name}. See `prefect block ls`, "
            f"or save one with {kind.__name__}(...).save({name!r})."
        ) from None
