"""Putting the deployments of prefect.yaml on a server, without undoing what people changed there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import construct_schedule
from prefect.exceptions import ObjectNotFound
from prefect.flows import Flow, load_flow_from_entrypoint
from prefect.utilities.callables import parameter_schema

from prefect_training.jobs.config import read_yaml
from prefect_training.jobs.identity import digest

FILE = Path(__file__).with_name("prefect.yaml")
_SERVED = "-served"
Fields = dict[str, Any]


@dataclass(frozen=True)
class Registered:
    """What became of one deployment."""

    # None if someone else's deployment has the name.
    id: UUID | None
    flow: str
    name: str
    # "created", "updated", "unchanged" or "skipped".
    change: str

    def __str__(self) -> str:
        why = "" if self.id else ": it runs a flow that is not ours. Rename it to make room for ours."
        return f"{self.change:<11}deployment {self.flow}/{self.name}{why}"


def default_pool() -> str:
    return str(read_yaml(FILE)["definitions"]["shared"]["work_pool"]["name"])


def current_pool(client: SyncPrefectClient) -> str | None:
    """The pool that an earlier `deploy` chose."""
    return next((found.work_pool_name for found in _deployed(client)), None)


def register_for_workers(
    client: SyncPrefectClient, pool: str, move: bool, folder: str | None, compute: str | None
) -> list[Registered]:
    """New deployments go to `pool`; those that exist only if `move`."""
    project, earlier = read_yaml(FILE), _deployed(client)
    steps = (earlier[0].pull_steps if earlier else None) or project["pull"]
    if folder:
        steps = [{step: {"folder": folder} for step in project["pull"][0]}]
    registered = []
    for entry in project["deployments"]:
        first = {
            "work_pool_name": pool,
            "pull_steps": steps,
            "job_variables": entry["work_pool"]["job_variables"],
            **_usual_compute(earlier),
        }
        chosen = ({"work_pool_name": pool} if move else {}) | ({"pull_steps": steps} if folder else {})
        registered.append(_register(client, entry, entry["name"], compute, first, chosen))
    return registered


def register_for_serve(client: SyncPrefectClient, compute: str | None) -> list[Registered]:
    """Under names of their own, so that trying `serve` takes nothing away from a work pool."""
    entries, first = read_yaml(FILE)["deployments"], _usual_compute(_deployed(client, _SERVED))
    return [_register(client, entry, entry["name"] + _SERVED, compute, first, {}) for entry in entries]


def _deployed(client: SyncPrefectClient, suffix: str = "") -> list[DeploymentResponse]:
    return [
        found
        for entry in read_yaml(FILE)["deployments"]
        if (found := _find(client, f"{_flow_of(entry).name}/{entry['name']}{suffix}"))
        and _is_ours(found, entry)
    ]


def _usual_compute(earlier: list[DeploymentResponse]) -> Fields:
    """What most of them have, which is the last `--compute` unless people changed most by hand."""
    computes = [found.parameters.get("compute") for found in earlier]
    usual = max(computes, key=computes.count, default=None)
    return {"parameters": {"compute": usual}} if usual else {}


def _flow_of(entry: Fields) -> Flow[..., Any]:
    return load_flow_from_entrypoint(entry["entrypoint"], use_placeholder_flow=False)


def _is_ours(found: DeploymentResponse, entry: Fields) -> bool:
    return (found.entrypoint or "").startswith(("prefect_training.", entry["entrypoint"]))


def _register(
    client: SyncPrefectClient, entry: Fields, name: str, compute: str | None, first: Fields, chosen: Fields
) -> Registered:
    """`chosen` and what follows from the code are always set, and `first` only in a new deployment. The
    entry's own settings are set when it is new or was edited, which its digest in `version` tells."""
    flow = _flow_of(entry)
    found = _find(client, f"{flow.name}/{name}")
    if found and not _is_ours(found, entry):
        return Registered(None, flow.name, name, "skipped")
    wanted = {
        "entrypoint": entry["entrypoint"],
        "parameter_openapi_schema": parameter_schema(flow).model_dump(mode="json", exclude_unset=True),
        "parameters": found.parameters if found else {},
        "version": digest(entry)[:12],
        **(chosen if found else first),
    }
    if edited := not found or found.version != wanted["version"]:
        wanted |= {
            "parameters": wanted["parameters"] | entry.get("parameters", {}),
            "tags": sorted({*entry["tags"], *(found.tags if found else ())}),
            "concurrency_limit": entry.get("concurrency_limit"),
            "description": entry.get("description", flow.description),
        }
    if compute:
        wanted["parameters"] = wanted["parameters"] | {"compute": compute}
    if not found:
        flow_id = client.create_flow_from_name(flow.name)
        created = client.create_deployment(
            flow_id, name, enforce_parameter_schema=True, schedules=_schedules(entry), **wanted
        )
        return Registered(created, flow.name, name, "created")
    if edited:
        _update_schedules(client, found, entry)
    if changed := {field: value for field, value in wanted.items() if _value(found, field) != value}:
        client.update_deployment(found.id, DeploymentUpdate(**changed))
    return Registered(found.id, flow.name, name, "updated" if changed else "unchanged")


def _find(client: SyncPrefectClient, full_name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(full_name)
    except ObjectNotFound:
        return None


def _value(found: DeploymentResponse, field: str) -> object:
    if field == "concurrency_limit":
        return found.global_concurrency_limit and found.global_concurrency_limit.limit
    return getattr(found, field)


def _schedules(entry: Fields) -> list[DeploymentScheduleCreate]:
    schedules = []
    for written in entry.get("schedules", ()):
        times = dict(written)
        slug, active = times.pop("slug"), times.pop("active", True)
        schedule = construct_schedule(**times)
        schedules.append(DeploymentScheduleCreate(schedule=schedule, slug=slug, active=active))
    return schedules


def _update_schedules(client: SyncPrefectClient, found: DeploymentResponse, entry: Fields) -> None:
    """One by one, as an update of the deployment would drop their parameters and people's own schedules."""
    ids = {existing.slug: existing.id for existing in found.schedules}
    for one in _schedules(entry):
        if one.slug in ids:
            client.update_deployment_schedule(found.id, ids[one.slug], schedule=one.schedule)
        else:
            client.create_deployment_schedules(found.id, [one])
