"""Turning a flow's `compute` parameter into a block."""

from typing import Annotated, Any, cast

from prefect.blocks.core import Block
from pydantic import BeforeValidator, Field

from prefect_training.blocks.compute import Compute
from prefect_training.blocks.local import LocalMachine
from prefect_training.errors import InvalidInput
from prefect_training.jobs.config import validated


def _kinds() -> dict[str, type[Compute]]:
    kinds, unvisited = {}, [Compute]
    while unvisited:
        kind = unvisited.pop()
        unvisited += kind.__subclasses__()
        if slug := vars(kind).get("_block_type_slug"):
            kinds[slug] = kind
    return dict(sorted(kinds.items()))


def _from_fields(given: Any) -> Any:
    """A block that was passed as an object comes back from the server as its fields."""
    if not isinstance(given, dict):
        return given
    if saved_id := given.get("_block_document_id"):
        # The saved block has the secrets; the fields have asterisks.
        return Block.load_from_ref(saved_id)
    if (kind := _kinds().get(given.get("block_type_slug", ""))) is None:
        raise ValueError(f"name a saved block as slug/name, or add a block_type_slug: {', '.join(_kinds())}")
    return validated(kind, given, "compute")


ComputeChoice = Annotated[
    Compute | str | None,
    BeforeValidator(_from_fields),
    Field(title="Compute", description="A saved block, or its slug/name. This machine if unset."),
]


def load_compute(choice: Compute | str | None) -> Compute:
    if isinstance(choice, Compute):
        return choice
    slug, _, name = (choice or "").strip().lower().partition("/")
    if slug in ("", "local", "local-machine") and not name:
        return LocalMachine()
    if slug not in _kinds() or not name:
        forms = ", ".join(f"{slug}/NAME" for slug in _kinds())
        raise InvalidInput(f"compute: {choice!r} does not name a block. Write one of {forms}.")
    kind = _kinds()[slug]
    try:
        return cast(Compute, kind.load(name))
    except ValueError:
        raise InvalidInput(
            f"compute: there is no saved block {slug}/{name}. See `prefect block ls`, "
            f"or save one with {kind.__name__}(...).save({name!r})."
        ) from None
