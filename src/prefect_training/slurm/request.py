"""What a job asks of Slurm: its own resources, over its batch script's, over the block's routing."""

import math
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from prefect_training.errors import InvalidInput
from prefect_training.jobs.job import Job
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.work import Program
from prefect_training.slurm.directives import Options, long_options, script_options
from prefect_training.slurm.replies import Gpus
from prefect_training.slurm.settings import SlurmSettings
from prefect_training.slurm.shards import shards_for

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# Whoever sets one of these replaces what lower layers said with any of them.
_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"), _GPU_OPTIONS)
_SIZES = ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "mincpus", "mem", "gres", *_GPU_OPTIONS)
_BLAME = {
    r"invalid account|account/partition": ("account", "partition"),
    r"invalid qos": ("qos",),
    r"time limit|walldur|--time": ("time", "partition"),
    r"gres|generic resource": ("gres", *_GPU_OPTIONS),
    r"feature|constraint": ("constraint",),
    r"dependency": ("dependency",),
    r"node name": ("exclude", "nodelist"),
    r"memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
    r"node configuration|node count|processors|cpu count|accounting/qos": (
        *_SIZES,
        "constraint",
        "partition",
    ),
    r"partition": ("partition",),
}

# An option's value, and the field that a message should name for it.
_Layer = dict[str, tuple[str | bool, str]]


@dataclass(frozen=True)
class Request:
    """Equal requests can share an array."""

    # Several for a heterogeneous job.
    components: tuple[tuple[tuple[str, str | bool], ...], ...]
    slots: int
    # Whether the job is warned of its time limit, and may then pause with status 75.
    continues: bool
    # Whether the job may start steps or requeue itself, so that its exit status alone proves nothing.
    calls_slurm: bool
    gpus: int
    origins: dict[str, str] = field(compare=False)

    @property
    def options(self) -> Options:
        return dict(self.components[0])

    @property
    def fits_an_array(self) -> bool:
        return self.slots == 1 and len(self.components) == 1 and not self.has_own_log

    @property
    def has_own_log(self) -> bool:
        return bool(self.options.keys() & {"output", "error"})

    @property
    def stays_held(self) -> bool:
        return "hold" in self.options

    @property
    def clusters(self) -> list[str]:
        return str(self.options.get("clusters", "")).split(",")

    @property
    def warning_signal(self) -> str:
        """The signal that Slurm will send to the batch shell alone."""
        if not (match := re.match(r"R?BR?:(?:SIG)?(\w+)", str(self.options.get("signal", "")).upper())):
            return ""
        with suppress(ValueError):
            return signal.Signals(int(match[1])).name.removeprefix("SIG")
        return match[1]

    @property
    def demands(self) -> str:
        return self._fields((*_SIZES, "constraint", "nodelist", "exclude", "partition"))

    def explain_refusal(self, name: str, words: str) -> InvalidInput:
        suspects = next((names for cause, names in _BLAME.items() if re.search(cause, words, re.I)), None)
        advice = "Check the job's resources and the block"
        if asked := self._fields(suspects or [option for option in self.options if f"--{option}" in words]):
            advice = f"Check {asked}"
        elif suspects:
            advice = f"No --{suspects[0]} was given; set it in the job's resources or in the block"
        return InvalidInput(f"Slurm refused {name}: {words}. {advice}.")

    def _fields(self, names: Sequence[str]) -> str:
        options = self.options
        return ", ".join(f"{self.origins[n]} (--{n}={options[n]})" for n in names if n in options)


def request_for(
    program: Program,
    resources: Resources,
    settings: SlurmSettings,
    folder: str,
    gpus_of: Callable[[str], Sequence[Gpus]] = lambda cluster: (),
) -> Request:
    """`folder` is where the relative paths of a batch script's own options start. `gpus_of` is called only
    for a share of a GPU."""
    job = program if isinstance(program, Job) else None
    own = [_layer_of(resources, program, "resources")]
    if job and job.groups:
        shared = own.pop()
        own = [_merged(shared, _layer_of(group, job, f"groups.{n}")) for n, group in enumerate(job.groups)]
    elif job and job.script:
        first, *others = (
            _labelled(options, f"#SBATCH in {job.script}")
            for options in script_options(job.script_text(), job.script)
        )
        own = [_merged(first, own[0]), *others]

    training = job is None
    slots = resources.slots or (settings.slots if training else 1)
    layers = [_merged(_routed(settings, _count_gpus(layer), training), layer) for layer in own]
    if slots > 1 and len(layers) > 1:
        raise InvalidInput(f"resources.slots: {program.name} is heterogeneous, which Slurm cannot chain.")
    gpus = sum(map(_count_gpus, layers))
    layers = [_in_shards(layer, gpus_of) for layer in layers]
    calls_slurm = "signal" in layers[0] or (_calls_slurm(job) if job else resources.node_count > 1)
    if continues := training or slots > 1:
        limit = _minutes(str(layers[0].get("time", ("", ""))[0]))
        seconds = min(settings.warn_before.total_seconds(), limit * 15 if limit else math.inf, 65535)
        layers[0].setdefault("signal", (f"B:USR1@{math.ceil(seconds)}", "the block's warn_before"))
    if layers[0].keys() & {"output", "error", "input"}:
        layers[0].setdefault("chdir", (folder, "base_dir"))
    components = tuple(tuple((n, v) for n, (v, _) in layer.items() if v is not False) for layer in layers)
    origins = {name: origin for name, (_, origin) in layers[0].items()}
    return Request(components, slots, continues, calls_slurm, gpus, origins)


def _calls_slurm(job: Job) -> bool:
    text = " ".join([*job.command, job.script_text()])
    return bool(job.ranks or job.commands or re.search(r"\b(srun|mpirun|mpiexec|requeue)\b", text))


def _labelled(options: Options, origin: str) -> _Layer:
    return {name: (value, origin) for name, value in options.items()}


def _merged(lower: _Layer, upper: _Layer) -> _Layer:
    beaten = {name for rivals in _RIVALS if upper.keys() & set(rivals) for name in rivals}
    merged = {name: entry for name, entry in lower.items() if name not in beaten}
    if "gres" in merged and upper.keys() & set(_GPU_OPTIONS):
        others = [kind for kind in _listed(merged, "gres") if not kind.startswith(("gpu", "shard"))]
        merged["gres"] = (",".join(others) or False, merged["gres"][1])
    return merged | upper


def _listed(layer: _Layer, option: str) -> list[str]:
    return [word for word in str(layer.get(option, ("", ""))[0] or "").split(",") if word]


def _in_shards(layer: _Layer, gpus_of: Callable[[str], Sequence[Gpus]]) -> _Layer:
    """A share counts as one GPU until the partition is chosen, which says how many shards it is."""
    asked, origin = layer.get("gpus-per-node", ("", ""))
    if not (share := re.fullmatch(r"(?:(.+):)?(0\.\d+)", str(asked))):
        return layer
    rest = {name: entry for name, entry in layer.items() if name != "gpus-per-node"}
    gres = _listed(layer, "gres")
    if any(kind.startswith("shard") for kind in gres):
        return rest
    cluster = gpus_of(",".join(_listed(layer, "clusters")))
    shards = shards_for(float(share[2]), share[1] or "", _listed(layer, "partition"), cluster, origin)
    return rest | {"gres": (",".join([*gres, shards]), origin)}


def _layer_of(resources: Resources, program: Program, prefix: str) -> _Layer:
    gpus = resources.gpus if resources.gpus is not None else resources.gpu_type and 1
    typed_gpus = f"{resources.gpu_type}:{gpus}" if resources.gpu_type else gpus
    given: dict[str, tuple[object, str]] = {
        "nodes": (resources.nodes, "nodes"),
        **_tasks_and_cpus(resources, program, prefix),
        "gpus-per-node": (False if gpus == 0 else typed_gpus, "gpus"),
        "mem": (resources.memory, "memory"),
        "time": (resources.time_limit and _clock(resources.time_limit), "time_limit"),
        "partition": (resources.partition, "partition"),
        "account": (resources.account, "account"),
        "qos": (resources.qos, "qos"),
        "constraint": (resources.constraint, "constraint"),
        "exclude": (",".join(resources.exclude_nodes) or None, "exclude_nodes"),
    }
    if resources.after:
        given["dependency"] = ("afterok:" + ":".join(resources.after), "after")
        given["kill-on-invalid-dep"] = ("yes", "after")
    layer: _Layer = {
        option: (value is not False and str(value), f"{prefix}.{name}")
        for option, (value, name) in given.items()
        if value is not None
    }
    origin = f"{prefix}.options"
    return _merged(layer, _labelled(long_options(resources.options, origin), origin))


def _tasks_and_cpus(resources: Resources, program: Program, prefix: str) -> dict[str, tuple[object, str]]:
    """Our `cpus` are for each node, and Slurm's for each task."""
    if not isinstance(program, Job):
        # One task on each node starts that node's ranks.
        cpus = resources.cpus or (resources.ranks_per_node if resources.ranks_per_node > 1 else None)
        return {"ntasks-per-node": (1, "nodes"), "cpus-per-task": (cpus, "cpus")}
    tasks, per_node, threads = resources.tasks, resources.processes_per_node, program.threads
    if not (tasks or per_node or program.groups):
        if program.ranks and all(ranks.count for ranks in program.ranks):
            tasks = sum(ranks.count or 0 for ranks in program.ranks)
        elif (program.ranks or program.commands) and resources.cpus and threads:
            per_node = max(1, resources.cpus // threads)
    on_a_node = per_node or math.ceil((tasks or 1) / resources.node_count)
    options: dict[str, tuple[object, str]] = {
        "ntasks": (tasks, "tasks"),
        "ntasks-per-node": (per_node, "processes_per_node"),
        "cpus-per-task": (threads, "cpus"),
    }
    if not resources.cpus:
        return options
    if on_a_node * (threads or 1) > resources.cpus:
        raise InvalidInput(
            f"{prefix}.cpus: {program.name} puts {on_a_node} ranks of {threads or 1} threads on a node, "
            f"but asks for {resources.cpus} CPUs there. Ask for more CPUs or nodes, or for fewer ranks."
        )
    if program.script and not (tasks or per_node or threads):
        # The script may have tasks of its own, among which these are to be shared.
        lines = script_options(program.script_text(), program.script)[0]
        if lines.keys() & {"ntasks", "ntasks-per-node"}:
            return {"mincpus": (resources.cpus, "cpus")}
    each = threads or resources.cpus // on_a_node
    options["cpus-per-task"] = (each, "cpus")
    if each * on_a_node < resources.cpus:
        options["mincpus"] = (resources.cpus, "cpus")
    if tasks and not resources.nodes:
        options["nodes"] = (1, "nodes")
    return options


def _routed(settings: SlurmSettings, gpus: int, training: bool) -> _Layer:
    partitions = [["cpu_partition"], ["single_gpu_partition", "multi_gpu_partition"], ["multi_gpu_partition"]]
    choices = {
        "partition": [*partitions[min(gpus, 2)], "partition"],
        "account": ["gpu_account" if gpus else "cpu_account", "account"],
        "qos": ["qos"],
        "time": ["training_time_limit", "time_limit"] if training else ["time_limit"],
    }
    layer = _labelled(long_options(settings.options, "the block's options"), "the block's options")
    for option, names in choices.items():
        if name := next((name for name in names if getattr(settings, name)), None):
            value = getattr(settings, name)
            layer[option] = (_clock(value) if option == "time" else value, f"the block's {name}")
    return layer


def _count_gpus(layer: _Layer) -> int:
    """In the whole component."""

    def number(option: str) -> int:
        match = re.match(r"\d+", str(layer.get(option, ("", ""))[0]))
        return int(match[0]) if match else 0

    def gpus(option: str, prefix: str = "") -> int:
        kinds = str(layer.get(option, ("", ""))[0] or "").removeprefix("gres/").split(",")
        counts = [kind.rpartition(":")[2] for kind in kinds if kind and kind.startswith(prefix)]
        return sum(int(count) if count.isdecimal() else 1 for count in counts)

    nodes = number("nodes") or 1
    tasks = number("ntasks") or nodes * (number("ntasks-per-node") or 1)
    per_node = gpus("gres", "gpu") + gpus("gpus-per-node") + gpus("gpus-per-socket")
    return max(gpus("gpus"), per_node * nodes, gpus("gpus-per-task") * tasks)


def _clock(duration: timedelta) -> str:
    hours, minutes = divmod(math.ceil(duration.total_seconds() / 60), 60)
    return f"{hours:02}:{minutes:02}:00"


def _minutes(clock: str) -> int | None:
    match = re.fullmatch(r"(\d+):(\d\d):\d\d|(\d+)", clock)
    return 60 * int(match[1] or 0) + int(match[2] or match[3]) if match else None
