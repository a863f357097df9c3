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
Fields = dict[str, Any]


@dataclass(frozen=True)
class Registered:
    id: UUID
    flow: str
    name: str
    # "created", "updated" or "unchanged".
    change: str

    def __str__(self) -> str:
        return f"{self.change:<11}deployment {self.flow}/{self.name}"


def default_pool() -> str:
    return str(read_yaml(FILE)["definitions"]["shared"]["work_pool"]["name"])


def current_pool(client: SyncPrefectClient) -> str | None:
    """The pool that an earlier `deploy` chose."""
    entry = read_yaml(FILE)["deployments"][0]
    found = _find(client, f"{load_flow_from_entrypoint(entry['entrypoint']).name}/{entry['name']}")
    return found.work_pool_name if found else None


def register_for_workers(
    client: SyncPrefectClient, pool: str, move: bool, folder: str | None, compute: str | None
) -> list[Registered]:
    """New deployments go to `pool`; those that exist only if `move`."""
    project = read_yaml(FILE)
    steps = [{step: {"folder": folder} for step in project["pull"][0]}] if folder else project["pull"]
    registered = []
    for entry in project["deployments"]:
        first = {
            "work_pool_name": pool,
            "pull_steps": steps,
            "job_variables": entry["work_pool"]["job_variables"],
        }
        chosen = ({"work_pool_name": pool} if move else {}) | ({"pull_steps": steps} if folder else {})
        registered.append(_register(client, entry, entry["name"], compute, first, chosen))
    return registered


def register_for_serve(client: SyncPrefectClient, compute: str | None) -> list[Registered]:
    """Under names of their own, so that trying `serve` takes nothing away from a work pool."""
    entries = read_yaml(FILE)["deployments"]
    return [_register(client, entry, f"{entry['name']}-served", compute, {}, {}) for entry in entries]


def _register(
    client: SyncPrefectClient, entry: Fields, name: str, compute: str | None, first: Fields, chosen: Fields
) -> Registered:
    """`chosen` and what follows from the code are always set, and `first` only in a new deployment. The
    entry's own settings are set when it is new or was edited, which its digest in `version` tells."""
    flow: Flow[..., Any] = load_flow_from_entrypoint(entry["entrypoint"], use_placeholder_flow=False)
    found = _find(client, f"{flow.name}/{name}")
    wanted = {
        "entrypoint": entry["entrypoint"],
        "parameter_openapi_schema": parameter_schema(flow).model_dump(mode="json", exclude_unset=True),
        "parameters": found.parameters if found else {},
        "version": digest(entry)[:12],
    }
    if not found or found.version != wanted["version"]:
        wanted |= _settings(entry, found)
        wanted["description"] = entry.get("description", flow.description)
    wanted |= chosen if found else first
    if compute:
        wanted["parameters"] = wanted["parameters"] | {"compute": compute}
    if not found:
        flow_id = client.create_flow_from_name(flow.name)
        created = client.create_deployment(flow_id, name, enforce_parameter_schema=True, **wanted)
        return Registered(created, flow.name, name, "created")
    if changed := {field: value for field, value in wanted.items() if _value(found, field) != value}:
        if "schedules" in changed:
            changed["schedules"] = [one.model_dump(exclude_unset=True) for one in changed["schedules"]]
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


def _settings(entry: Fields, found: DeploymentResponse | None) -> Fields:
    settings = {
        "parameters": (found.parameters if found else {}) | entry.get("parameters", {}),
        "tags": sorted({*entry["tags"], *(found.tags if found else ())}),
        "concurrency_limit": entry.get("concurrency_limit"),
    }
    switched_on = {schedule.slug: schedule.active for schedule in found.schedules} if found else {}
    schedules = []
    for written in entry.get("schedules", ()):
        times = dict(written)
        slug, active = times.pop("slug"), times.pop("active", True)
        schedule = construct_schedule(**times)
        schedules.append(
            DeploymentScheduleCreate(schedule=schedule, slug=slug, active=switched_on.get(slug, active))
        )
    return settings | ({"schedules": schedules} if schedules else {})
