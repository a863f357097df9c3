"""What a `Training` becomes on SageMaker, whether it runs alone or as each trial of a search."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

from prefect_training.archive.sources import is_archive_name
from prefect_training.errors import InvalidInput
from prefect_training.jobs.identity import canonical
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.states import JobState
from prefect_training.sagemaker import entry
from prefect_training.sagemaker.aws import Aws, Json
from prefect_training.sagemaker.images import choose_image
from prefect_training.sagemaker.instances import Machine, choose_machine
from prefect_training.sagemaker.names import is_tuning
from prefect_training.sagemaker.s3 import Data, S3Files
from prefect_training.sagemaker.settings import DEFAULT_TIME_LIMIT, Settings
from prefect_training.training.bundle import Bundle, package_bundle
from prefect_training.training.description import Training
from prefect_training.training.launch import Launch, Places
from prefect_training.training.launching import launch_of
from prefect_training.training.numbers import NUMBER
from prefect_training.training.relay import relayed_pattern

_BUNDLE_NAME = "sourcedir.tar.gz"
# Not for request_fields: they say whose job it is and what it can cost, or may hold secrets.
_OUR_FIELDS = {
    *("TrainingJobName", "Tags", "HyperParameters", "StaticHyperParameters", "Environment"),
    *("InstanceGroups", "KeepAlivePeriodInSeconds", "EnableManagedSpotTraining", "RetryStrategy"),
}


def archives_in(data: Data) -> list[str]:
    """What a job unpacks: an archive, or a folder's archives if it has no folders of its own. Numbered
    tars are shards, which loaders read as they are."""
    names = [name for name in data.sizes if is_archive_name(name)]
    tars = [re.sub(r"\d+", "", name) for name in names if ".tar" in name.lower()]
    return [] if len(set(tars)) < len(tars) or any("/" in name for name in data.sizes) else sorted(names)


def disk_gb(data: Data) -> float:
    """An archive counts twice, as it stays beside what is unpacked from it."""
    return (sum(data.sizes.values()) + sum(data.sizes[name] for name in archives_in(data))) / 1e9


def is_streamed(settings: Settings, data: Data) -> bool:
    """FastFile takes only folders, and an archive has to be unpacked anyway."""
    return settings.input_mode == "FastFile" and not (data.file or data.file_system or archives_in(data))


def is_study_trial(training: Training, attempt: Attempt) -> bool:
    return bool(training.trial.sampled) and not is_tuning(attempt)


def fallback_of(settings: Settings, attempt: Attempt) -> str | None:
    """Each attempt that got no instance, or lost it, moves on to the next type, and then round again."""
    types = [None, *settings.fallback_instance_types]
    return types[attempt.retried.count(JobState.NODE_FAILED) % len(types)]


def machine_for(
    settings: Settings, resources: Resources, data: Mapping[str, Data], fallback: str | None
) -> Machine:
    copied = sum(disk_gb(at) for at in data.values() if not is_streamed(settings, at))
    chosen = settings.model_copy(update={"instance_type": fallback}) if fallback else settings
    return choose_machine(chosen, resources, copied)


@dataclass(frozen=True)
class Definition:
    """A training with its machine, image, code and data decided."""

    training: Training
    resources: Resources
    data: Mapping[str, Data]
    machine: Machine
    image: str
    bundle: Bundle
    bundle_uri: str
    launch: Launch
    # The archive of the installed requirements, if there are any.
    environment_uri: str | None

    @property
    def places(self) -> Places:
        """As they are in AWS's containers."""
        data = {
            name: f"/tmp/{entry.DATA_FOLDER}/{name}"
            if archives_in(at)
            else f"/opt/ml/input/data/{name}/{at.file or ''}".rstrip("/")
            for name, at in self.data.items()
        }
        return Places("/opt/ml/model", "/opt/ml/output/data", "/opt/ml/checkpoints", "/tmp/params.json", data)

    @property
    def time_limit(self) -> timedelta:
        return self.resources.time_limit or DEFAULT_TIME_LIMIT


def define(
    aws: Aws,
    files: S3Files,
    training: Training,
    source: Bundle,
    attempt: Attempt,
    environment_uri: str | None = None,
) -> Definition:
    data = {name: files.data_at(location) for name, location in training.input_locations().items()}
    for name, found in data.items():
        if not found.file_system:
            aws.require_nearby(f"data {name!r}", found.uri)
        elif not aws.settings.subnets:
            raise InvalidInput(
                f"data {name!r}: only a job in its VPC can mount {found.uri}. "
                "Set the block's subnets and security_group_ids."
            )
    resources = training.resources_after(attempt.retried)
    machine = machine_for(aws.settings, resources, data, fallback_of(aws.settings, attempt))
    launch = _with_metrics_relayed(launch_of(training), training)
    # A study has chosen its trial's values already, and `when` may have left some out.
    chosen_later = launch.sampled if is_tuning(attempt) else ()
    bundled = launch if is_tuning(attempt) else replace(launch, trial=0)
    # The toolkit would pip-install a requirements.txt or setup.py at the top, again in every trial.
    as_written = not (training.command or training.requirements)
    # Beside our own package, a setup.py that finds its packages by itself would find too many.
    installs = as_written and "setup.py" in source.files
    folder = "" if as_written and not installs else "source"
    offline = ["--no-index", "--no-build-isolation"] if aws.settings.network_isolation else []
    listed = ["-r", "requirements.txt"] if "requirements.txt" in source.files else []
    instructions = {
        # Values come with the request, since a search chooses some and others are secrets.
        "launch": asdict(bundled) | {"params": [*launch.params, *chosen_later], "env": list(launch.env)},
        "source": folder,
        "install": [".", *listed, *offline] if installs else [],
        # A job that has no network cannot ask whether it is being stopped.
        "poll_seconds": None
        if aws.settings.network_isolation
        else min(max(aws.settings.poll_seconds, 1), 10),
        "region": aws.region,
        "trial": is_tuning(attempt),
        "first_trial": bundled.trial,
        "channels": {name: {"file": at.file, "archives": archives_in(at)} for name, at in data.items()},
    }
    shim = {entry.PROGRAM: Path(entry.__file__).read_bytes(), entry.INSTRUCTIONS: canonical(instructions)}
    bundle = (source.inside(folder) if folder else source) | package_bundle() | Bundle(shim)
    image = choose_image(aws.settings, aws.region, machine.instance_type)
    for other in aws.settings.fallback_instance_types:
        machine_for(aws.settings, resources, data, other)
        if choose_image(aws.settings, aws.region, other) != image:
            raise InvalidInput(
                f"fallback_instance_types: {other} needs another image than {machine.instance_type}. "
                "List only types with GPUs, or only types without."
            )
    uri = f"{files.root}/sources/{bundle.id}/{_BUNDLE_NAME}"
    return Definition(training, resources, data, machine, image, bundle, uri, launch, environment_uri)


def _with_metrics_relayed(launch: Launch, training: Training) -> Launch:
    """SageMaker keeps an expression's last match, and knows neither progress bars nor `take`."""
    described = {name: at.as_written() for name, at in training.metrics.items() if not isinstance(at, str)}
    return replace(launch, relayed=described)


def hyperparameters(aws: Aws, definition: Definition) -> dict[str, str]:
    """The toolkit reads each value as JSON, so a string that looks like a number must be quoted."""
    as_channel = f"/opt/ml/input/data/{entry.CODE_CHANNEL}/{_BUNDLE_NAME}"
    ours = {
        "sagemaker_program": entry.PROGRAM,
        "sagemaker_submit_directory": as_channel if aws.settings.network_isolation else definition.bundle_uri,
        "sagemaker_region": aws.region,
        # Without it, the PyTorch images tear printed lines apart, and older ones pass arguments to a shell.
        "sagemaker_toolkit_native_launcher_enabled": True,
    }
    if taken := sorted(ours.keys() & definition.training.hyperparameters.keys()):
        raise InvalidInput(f"hyperparameters: {taken[0]} is set for you, from script and source. Remove it.")
    return {name: json.dumps(value) for name, value in (definition.training.hyperparameters | ours).items()}


def shared_fields(settings: Settings, definition: Definition, attempt: Attempt) -> Json:
    """The fields that CreateTrainingJob and a tuning job's definition have in common."""
    channels = [_data_channel(settings, name, data) for name, data in definition.data.items()]
    if settings.network_isolation:
        channels.append(_channel(entry.CODE_CHANNEL, definition.bundle_uri))
    if definition.environment_uri:
        channels.append(_channel(entry.ENVIRONMENT_CHANNEL, definition.environment_uri))
    is_trial = is_study_trial(definition.training, attempt)
    in_log = definition.training.metric_patterns
    metrics = {
        name: relayed_pattern(name) if name in definition.launch.relayed else _for_java(in_log[name])
        for name in definition.training.metrics
    }
    max_wait = settings.max_wait or 2 * definition.time_limit
    # Only an interrupted trial is ever continued, while a training may also be after its time limit.
    keeps_checkpoints = settings.spot or not is_tuning(attempt)
    ours = given(
        AlgorithmSpecification=given(
            TrainingImage=definition.image,
            TrainingInputMode="File",
            MetricDefinitions=[{"Name": name, "Regex": regex} for name, regex in metrics.items()],
        ),
        InputDataConfig=channels,
        ResourceConfig=given(
            InstanceType=definition.machine.instance_type,
            InstanceCount=definition.resources.node_count,
            VolumeSizeInGB=definition.machine.volume_gb,
            VolumeKmsKeyId=settings.volume_kms_key_id,
        ),
        StoppingCondition=given(
            MaxRuntimeInSeconds=seconds(definition.time_limit),
            MaxWaitTimeInSeconds=settings.spot and seconds(max_wait),
        ),
        EnableManagedSpotTraining=settings.spot,
        CheckpointConfig=keeps_checkpoints and {"S3Uri": attempt.checkpoints},
        Environment=dict(definition.launch.env)
        | ({entry.TRIAL_VARIABLE: str(definition.launch.trial)} if is_trial else {}),
        **block_fields(settings, attempt),
    )
    return _with_further(ours, settings.request_fields)


def _with_further(ours: Json, further: Json, path: str = "request_fields") -> Json:
    merged = dict(ours)
    for name, value in further.items():
        if name not in _OUR_FIELDS and isinstance(value, dict) and isinstance(ours.get(name), dict):
            merged[name] = _with_further(ours[name], value, f"{path}.{name}")
        elif name in ours or name in _OUR_FIELDS:
            raise InvalidInput(f"{path}.{name} is set for you, from the training and the block. Remove it.")
        else:
            merged[name] = value
    return merged


def block_fields(settings: Settings, attempt: Attempt) -> Json:
    """The role, network and output location. A raw request gets these too, unless it has its own."""
    return given(
        RoleArn=settings.role_arn,
        OutputDataConfig=given(S3OutputPath=attempt.folder, KmsKeyId=settings.kms_key_id),
        VpcConfig=given(Subnets=settings.subnets, SecurityGroupIds=settings.security_group_ids),
        EnableNetworkIsolation=settings.network_isolation,
    )


def given(**fields: object) -> Json:
    """Without what is unset, off or empty. Zero is a value."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


def seconds(duration: timedelta) -> int:
    return max(1, round(duration.total_seconds()))


def _for_java(regex: str) -> str:
    """Java names groups otherwise, and SageMaker does not drop the comma that a loose capture takes in."""
    plain = re.sub(r"\(\?P<\w+>", "(", regex)
    if plain.endswith(r"(\S+)") and re.compile(regex).groups == 1:
        return plain.removesuffix(r"(\S+)") + f"({NUMBER})"
    return plain


def _data_channel(settings: Settings, name: str, data: Data) -> Json:
    if not data.file_system:
        return _channel(name, data.uri) | given(InputMode=is_streamed(settings, data) and "FastFile")
    id, _, folder = data.uri.partition("://")[2].partition("/")
    source = {
        "FileSystemId": id,
        "FileSystemType": data.file_system,
        "DirectoryPath": f"/{folder.rstrip('/')}",
        "FileSystemAccessMode": "ro",
    }
    return {"ChannelName": name, "DataSource": {"FileSystemDataSource": source}}


def _channel(name: str, uri: str) -> Json:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}
