"""The automations that bring a run back to its jobs with nobody watching."""

from collections.abc import Sequence
from datetime import timedelta

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events.actions import Action, ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from prefect_training.errors import InvalidInput
from prefect_training.jobs.units import format_duration, parse_duration
from prefect_training.tasks.watch import SHUTDOWN_MESSAGE

TAG = "prefect-training"
HEARTBEAT_SECONDS = 30
# Three of Prefect's default heartbeats fit in this, which is what others' deployments with our tag send.
_CRASH_AFTER = "10m"
_SHORTEST_SILENCE = timedelta(seconds=45)
_RETRIES = 5
_MOST_RETRIES = 100
_LONGEST_RUN = timedelta(days=365)
# The server refuses an update that has this field.
_EDITABLE = AutomationCore.model_fields.keys() - {"owner_resource"}
Labels = dict[str, str | list[str]]


def choose(crash_after: str | None, retries: int | None) -> list[tuple[AutomationCore, bool]]:
    """Each automation, and whether it should replace one that is there: only if its setting was given."""
    try:
        silence = parse_duration(crash_after or _CRASH_AFTER)
    except ValueError as error:
        raise InvalidInput(f"--crash-after: {error}.") from None
    if silence < _SHORTEST_SILENCE:
        raise InvalidInput(
            f"--crash-after {crash_after} would take healthy runs for crashed, as heartbeats come every "
            f"{HEARTBEAT_SECONDS}s. Give {format_duration(_SHORTEST_SILENCE)} or more."
        )
    count = _RETRIES if retries is None else retries
    if not 0 <= count <= _MOST_RETRIES:
        raise InvalidInput(f"--retries is {count}. Give 0 to {_MOST_RETRIES}.")
    retrying = [(automation, retries is not None) for automation in _retries(count)]
    return [(_mark_crashed(silence), bool(crash_after)), *retrying]


def install(client: SyncPrefectClient, automation: AutomationCore, replace: bool) -> str:
    """Returns "created", "updated" or "unchanged". Actions that people added are kept."""
    if not (named := client.read_automations_by_name(automation.name)):
        client.create_automation(automation)
        return "created"
    found = named[0]
    ours = {field: getattr(automation, field) for field in automation.model_fields_set}
    ours["actions"] = _with_ours(found.actions, automation.actions[0])
    wanted = AutomationCore(**{field: getattr(found, field) for field in _EDITABLE} | ours)
    if not replace or (found.trigger, found.enabled) == (wanted.trigger, wanted.enabled):
        return "unchanged"
    client.update_automation(found.id, wanted)
    return "updated"


def _with_ours(actions: Sequence[Action], ours: Action) -> list[Action]:
    """Ours takes the place of the first that sets the same state. Its message varies with the settings."""
    for place, action in enumerate(actions):
        if action.model_dump(exclude={"message"}) == ours.model_dump(exclude={"message"}):
            return [*actions[:place], ours, *actions[place + 1 :]]
    return [ours, *actions]


def _mark_crashed(silence: timedelta) -> AutomationCore:
    message = f"No heartbeat for {format_duration(silence)}. Its jobs were left running."
    return AutomationCore(
        name=f"{TAG}: mark silent runs crashed",
        description="A run whose process was killed would otherwise stay Running for ever.",
        trigger=_for_each_of_our_runs({}, "heartbeat", "*", Posture.Proactive, silence),
        actions=[ChangeFlowRunState(state=StateType.CRASHED, name="Crashed", message=message)],
    )


def _retries(retries: int) -> list[AutomationCore]:
    counts: Labels = {"prefect.run-count": [str(count + 1) for count in range(max(retries, 1))]}
    # The run count rises only when a run gets as far as Running. Without a Running event for each retry,
    # a run that can no longer start would be retried without end.
    crash = _for_each_of_our_runs(counts, "Running", "Crashed", Posture.Reactive, _LONGEST_RUN)
    # On SIGTERM, `serve` ends its runs as Cancelled. Only the message tells that from a person's Cancel.
    shutdown: Labels = {**counts, "prefect.state-message": SHUTDOWN_MESSAGE}
    restart = _for_each_of_our_runs(shutdown, None, "Cancelled", Posture.Reactive, timedelta(0))
    message = "Retrying, to re-attach to its jobs."
    return [
        AutomationCore(
            name=f"{TAG}: {name}",
            description=f"The run re-attaches to its jobs. Ends once it has run {retries + 1} times.",
            enabled=retries > 0,
            trigger=trigger,
            actions=[ChangeFlowRunState(state=StateType.SCHEDULED, name="AwaitingRetry", message=message)],
        )
        for name, trigger in {
            "retry crashed runs": crash,
            "resume runs after serve restarts": restart,
        }.items()
    ]


def _for_each_of_our_runs(
    labels: Labels, after: str | None, expect: str, posture: Posture, within: timedelta
) -> EventTrigger:
    return EventTrigger.model_validate(
        {
            "match": {"prefect.resource.id": "prefect.flow-run.*", **labels},
            "match_related": [
                {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{TAG}"},
                {"prefect.resource.role": "deployment"},
            ],
            "for_each": ["prefect.resource.id"],
            "after": [f"prefect.flow-run.{after}"] if after else [],
            "expect": [f"prefect.flow-run.{expect}"],
            "posture": posture,
            "within": within,
        }
    )
