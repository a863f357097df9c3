"""The automations that bring a run back to its jobs, or stop them, with nobody watching."""

import time
from collections.abc import Sequence
from datetime import timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.actions import Action, ChangeFlowRunState, ResumeFlowRun, RunDeployment
from prefect.events.schemas.automations import AutomationCore, CompoundTrigger, EventTrigger, Posture

from prefect_training.errors import InvalidInput
from prefect_training.jobs.units import format_duration, parse_duration
from prefect_training.tasks import waking
from prefect_training.tasks.waking import TAG as TAG
from prefect_training.tasks.watch import SHUTDOWN_MESSAGE

HEARTBEAT_SECONDS = 30
# Three of Prefect's default heartbeats fit in this, which is what others' deployments with our tag send.
_CRASH_AFTER = "10m"
_SHORTEST_SILENCE = timedelta(seconds=45)
_RETRIES = 5
_MOST_RETRIES = 100
_SUSPEND_AFTER = "30s"
# The least that Prefect's automations will wait.
_SHORTEST_PAUSE = timedelta(seconds=10)
# A week's job costs some 340 replays, and its end is noticed within half an hour.
_PAUSES = tuple(map(parse_duration, ("30s", "2m", "8m", "30m")))
# Makes an automation that was changed count a run that is already under way.
_UNDER_WAY_EVENT = f"{TAG}.run.under-way"
_SILENCE_WORDS = "No heartbeat for"
# How Prefect's worker reports a run that it gave up on because the server was busy.
_BUSY_WORDS = "Failed to submit flow run to infrastructure: PrefectHTTPStatusError: Server error '503"
_SECONDS_TO_LOAD = 2
_LONGEST_RUN = timedelta(days=365)
# The server refuses an update that has this field.
_EDITABLE = AutomationCore.model_fields.keys() - {"owner_resource"}
Labels = dict[str, str | list[str]]


def choose(
    crash_after: str | None, retries: int | None, suspend_after: str | None = None
) -> list[tuple[AutomationCore, bool]]:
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
    return [
        (_mark_crashed(silence), bool(crash_after)),
        *retrying,
        (_wake(suspend_after), bool(suspend_after)),
    ]


def install(client: SyncPrefectClient, automation: AutomationCore, replace: bool) -> str:
    """Returns "created", "updated" or "unchanged". Actions that people added are kept."""
    if not (named := client.read_automations_by_name(automation.name)):
        client.create_automation(automation)
        return "created"
    found = named[0]
    ours = {field: getattr(automation, field) for field in automation.model_fields_set}
    ours["actions"] = _with_ours(found.actions, automation.actions[0])
    wanted = AutomationCore(**{field: getattr(found, field) for field in _EDITABLE} | ours)
    if not replace or _effect(found) == _effect(wanted):
        return "unchanged"
    client.update_automation(found.id, wanted)
    return "updated"


def install_all(client: SyncPrefectClient, chosen: Sequence[tuple[AutomationCore, bool]]) -> None:
    """Prefect forgets the runs under way when an automation changes, so it is told of them again."""
    changed = set()
    for automation, replace in chosen:
        print(f"{(change := install(client, automation, replace)):<11}automation {automation.name}")
        changed |= {automation.name} if change != "unchanged" else set()
    if not (changed and _under_way(client)):
        return
    time.sleep(_SECONDS_TO_LOAD)
    # Listed again, as a run that has suspended meanwhile must be woken, and not taken for a silent one.
    for run in _under_way(client):
        if run.state_type is StateType.RUNNING:
            waking.tell_automations(client, _UNDER_WAY_EVENT, run, {"prefect.run-count": str(run.run_count)})
        elif (
            waking.WAKING in changed
            and run.state
            and (run.state.message or "").startswith(waking.PAUSE_WORDS)
        ):
            client.resume_flow_run(run.id)


def _under_way(client: SyncPrefectClient) -> list[FlowRun]:
    ours = {"tags": {"all_": [TAG]}, "deployment_id": {"is_null_": False}}
    wanted = FlowRunFilter.model_validate(ours | {"state": {"type": {"any_": ["RUNNING", "PAUSED"]}}})
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(flow_run_filter=wanted, offset=len(runs)):
        runs += page
    return runs


def _effect(automation: AutomationCore) -> object:
    runs = [action.deployment_id for action in automation.actions if isinstance(action, RunDeployment)]
    return automation.trigger, automation.enabled, runs


def _with_ours(actions: Sequence[Action], ours: Action) -> list[Action]:
    """Ours takes the place of the first that does the same, but for what varies with the settings."""
    varying = {"message", "deployment_id"}
    for place, action in enumerate(actions):
        if action.model_dump(exclude=varying) == ours.model_dump(exclude=varying):
            return [*actions[:place], ours, *actions[place + 1 :]]
    return [ours, *actions]


def _mark_crashed(silence: timedelta) -> AutomationCore:
    message = f"{_SILENCE_WORDS} {format_duration(silence)}. Its jobs were left running."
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
    # A server with a busy database can act twice on one silence, and so undo the retry before it begins.
    twice: Labels = {"prefect.state-message": [message, f"{_SILENCE_WORDS}*"]}
    undone = _for_each_of_our_runs(twice, "AwaitingRetry", "Crashed", Posture.Reactive, timedelta(hours=1))
    undone.for_each = {*undone.for_each, "prefect.run-count"}
    # No limit is needed: the worker tries for a minute each time, and the run starts once the server answers.
    busy: Labels = {"prefect.run-count": "0", "prefect.state-message": f"{_BUSY_WORDS}*"}
    turned_away = _for_each_of_our_runs(busy, None, "Crashed", Posture.Reactive, timedelta(0))
    return [
        AutomationCore(
            name=f"{TAG}: {name}",
            description=f"The run re-attaches to its jobs. Ends once it has run {retries + 1} times.",
            enabled=retries > 0,
            trigger=trigger,
            actions=[ChangeFlowRunState(state=StateType.SCHEDULED, name="AwaitingRetry", message=message)],
        )
        for name, trigger in {
            "retry crashed runs": _any_of([crash, undone, turned_away]),
            "resume runs after serve restarts": restart,
        }.items()
    ]


def _wake(suspend_after: str | None) -> AutomationCore:
    """A trigger for each length of pause. Runs read them too, to learn when they may suspend."""
    is_off = (suspend_after or "").strip().lower() == "never"
    try:
        first = parse_duration(_SUSPEND_AFTER if is_off else suspend_after or _SUSPEND_AFTER)
    except ValueError as error:
        raise InvalidInput(f"--suspend-after: {error}, or give never.") from None
    if first < _SHORTEST_PAUSE:
        raise InvalidInput(
            f"--suspend-after {suspend_after} is less than Prefect's automations can wait. "
            f"Give {format_duration(_SHORTEST_PAUSE)} or more."
        )
    triggers = [
        {
            "type": "event",
            "match": {
                "prefect.resource.id": "prefect.flow-run.*",
                "prefect.state-message": f"{waking.pause_words(pause)}*",
            },
            # The message holds a time, so each pause is counted by itself.
            "for_each": ["prefect.resource.id", "prefect.state-message"],
            "after": ["prefect.flow-run.Suspended"],
            "expect": [waking.BACK_EVENT],
            "posture": Posture.Proactive,
            "within": pause,
        }
        for pause in (first, *(pause for pause in _PAUSES if pause > first))
    ]
    return AutomationCore(
        name=waking.WAKING,
        description="Resumes a run that gave its worker back while it only waited for its jobs.",
        enabled=not is_off,
        trigger=_any_of(triggers),
        actions=[ResumeFlowRun(type="resume-flow-run")],
    )


def clean_up(deployment_id: UUID, served: bool) -> AutomationCore:
    """A run that a worker has goes to the pool's clean-up, and one that `serve` has to `serve`'s."""
    labels: Labels = {"prefect.run-count": "!0", "prefect.state-message": f"!{SHUTDOWN_MESSAGE}"}
    # A suspended run goes straight to Cancelled, and a killed one stays Cancelling for minutes.
    trigger = _for_each_of_our_runs(labels, None, "Cancel*", Posture.Reactive, timedelta(0)).model_dump()
    trigger["match_related"].append(
        {"prefect.resource.role": "deployment", "prefect.resource.name": f"*{waking.SERVED}"}
        if served
        else {"prefect.resource.role": "work-pool"}
    )
    run_id = {"__prefect_kind": "jinja", "template": "{{ event.resource.id.split('.')[-1] }}"}
    return AutomationCore(
        name=waking.cleaning_up(served),
        description="A run that is suspended or was killed has no process to stop its jobs.",
        trigger=EventTrigger.model_validate(trigger),
        actions=[
            RunDeployment.model_validate(
                {"type": "run-deployment", "deployment_id": deployment_id, "parameters": {"run_id": run_id}}
            )
        ],
    )


def _any_of(triggers: Sequence[object]) -> CompoundTrigger:
    return CompoundTrigger.model_validate(
        {"type": "compound", "require": "any", "within": None, "triggers": triggers}
    )


def _for_each_of_our_runs(
    labels: Labels, after: str | None, expect: str, posture: Posture, within: timedelta
) -> EventTrigger:
    return EventTrigger.model_validate(
        {
            # An update sends only the fields that were set.
            "type": "event",
            "match": {"prefect.resource.id": "prefect.flow-run.*", **labels},
            "match_related": [
                {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{TAG}"},
                {"prefect.resource.role": "deployment"},
            ],
            "for_each": ["prefect.resource.id"],
            "after": [f"prefect.flow-run.{after}", _UNDER_WAY_EVENT] if after else [],
            "expect": [f"prefect.flow-run.{expect}"],
            "posture": posture,
            "within": within,
        }
    )
