"""The lines of a job's script that start its ranks with srun."""

import shlex
from collections.abc import Callable, Sequence

from prefect_training.errors import InvalidInput
from prefect_training.jobs.job import Job
from prefect_training.slurm.request import Request

# All launchers of a training leave together. Killing the slower ones at once would hide the true status.
ON_EACH_NODE = (
    'srun --export=ALL --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 '
    "--cpus-per-task=\"$(tr , '\\n' <<<\"$SLURM_JOB_CPUS_PER_NODE\" | sort -n | sed 's/(.*//;q')\" "
    "--kill-on-bad-exit=0 --wait=30"
)

# A node's name need not be a host name, and inside an image there is no scontrol to ask.
FIND_FIRST_NODE = r"""
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}
""".strip()

# Fills the groups in order. Old versions say PACK for HET, and a group that named no tasks has one a node.
_LAY_OUT = r"""
of_group() { local het=$1_HET_GROUP_$group pack=$1_PACK_GROUP_$group; echo "${!het:-${!pack-}}"; }
groups=${SLURM_HET_SIZE:-${SLURM_PACK_SIZE-}} placed=0 steps=()
for ((group = 0; group < ${groups:-1} && (most == 0 || placed < most); group++)); do
  if [[ $groups ]]; then
    size=$(of_group SLURM_NTASKS) nodes=$(of_group SLURM_JOB_NUM_NODES) cpus=$(of_group SLURM_CPUS_PER_TASK)
    each=$(of_group SLURM_NTASKS_PER_NODE)
    [[ ${SLURM_HET_SIZE-} ]] && which=(--het-group=$group) || which=(--pack-group=$group)
  else
    size=${SLURM_NTASKS-} nodes=$SLURM_JOB_NUM_NODES cpus=${SLURM_CPUS_PER_TASK-}
    each=${SLURM_NTASKS_PER_NODE-} which=()
  fi
  size=${size:-$((${nodes:-1} * ${each:-1}))}
  ((most && placed + size > most)) && size=$((most - placed))
  ((size < ${nodes:-1})) && nodes=$size
  ((placed += size))
  steps+=(: "${which[@]}" --nodes="${nodes:-1}" --ntasks="$size" --cpus-per-task="${cpus:=1}")
  steps+=("${step[@]}" "$cpus")
done
if ((placed < least)); then
  echo "The job has $least ranks, but its allocation has room for $placed. Ask for more tasks." >&2
  exit 2
fi
export PREFECT_TRAINING_RANKS=$placed
exec srun "${steps[@]:1}"
"""


def _bounds(job: Job) -> tuple[int, int]:
    """The least and the most ranks that the job can use; 0 for no upper bound."""
    if job.commands:
        return 1, len(job.commands)
    least = sum(ranks.count or 1 for ranks in job.ranks)
    return least, least if all(ranks.count for ranks in job.ranks) else 0


def check_room(job: Job, request: Request) -> None:
    room = 0
    for options in map(dict, request.components):
        tasks, nodes, each = (str(options.get(n, "")) for n in ("ntasks", "nodes", "ntasks-per-node"))
        if not (tasks or (nodes or "1") + each).isdecimal():
            # A range of nodes: only the allocation can tell.
            return
        room += int(tasks or 0) or int(nodes or 1) * int(each or 1)
    if (least := _bounds(job)[0]) > room:
        where = "its groups" if job.groups else "resources"
        raise InvalidInput(
            f"ranks: {job.name} has {least} ranks, but room for {room}. Raise tasks in {where}."
        )


def srun_lines(job: Job, script: str) -> list[str]:
    """Start `script` again as each rank. Unlike --multi-prog, that spans groups and mangles no argument."""
    least, most = _bounds(job)
    # A serial command that fails must not take the others with it.
    options = "--kill-on-bad-exit=0 --wait=0" if job.commands else "--kill-on-bad-exit=1"
    step = f"step=(--export=ALL {options} bash {shlex.quote(script)} rank)"
    return [f"least={least} most={most}", step, _LAY_OUT.strip()]


def rank_lines(job: Job, line_for: Callable[[Sequence[str]], str]) -> list[str]:
    """The start of the script, which is all that a rank runs."""
    # The threads come as an argument, since one group's SLURM_CPUS_PER_TASK leaks into the others.
    lines = [] if "OMP_NUM_THREADS" in job.env else ['export OMP_NUM_THREADS="$2"']
    if job.commands:
        lines += [
            "worst=0",
            f"for ((n = SLURM_PROCID; n < {len(job.commands)}; n += PREFECT_TRAINING_RANKS)); do",
            "  case $n in",
            *(f"    {n}) (exec {line_for(command)}) ;;" for n, command in enumerate(job.commands)),
            '  esac || { worst=$?; echo "Command $((n + 1)) exited with status $worst." >&2; }',
            "done",
            'exit "$worst"',
        ]
    else:
        counted = sum(ranks.count or 0 for ranks in job.ranks)
        lines.append("end=0")
        for ranks in job.ranks:
            count = ranks.count or f"PREFECT_TRAINING_RANKS - {counted}"
            lines.append(f"((SLURM_PROCID < (end += {count}))) && exec {line_for(ranks.command)}")
        lines.append("exit 2")
    return ["if [[ ${1-} == rank ]]; then", *(f"  {line}" for line in lines), "fi"]
