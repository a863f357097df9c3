"""What a site can never give. Slurm checks no limit of a held job, and lets most excesses pend for ever.

Only what is certain counts here, since a wrong refusal is worse than a wait that says its reason.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from prefect_training.slurm.client import Client
from prefect_training.slurm.replies import seconds

# A record of `scontrol show`.
Fields = Mapping[str, str]

_DEMANDS = "Partition QOS Account TimeLimit TimeMin TRES ReqTRES MinCPUsNode MinMemoryNode TresPerNode"
# By a limit's key in a QOS: its key in an association, and the end of Slurm's name for an excess of CPUs,
# memory, nodes or anything else.
_QUOTAS = {
    "MaxWallPJ": ("MaxWallPJ", ["MaxWallDurationPerJobLimit"] * 4),
    "MaxTRESPJ": (
        "MaxTRESPJ",
        ["MaxCpuPerJobLimit", "MaxMemoryPerJob", "MaxNodePerJobLimit", "MaxGRESPerJob"],
    ),
    "MaxTRESPU": ("", ["MaxCpuPerUserLimit", "MaxMemoryPerUser", "MaxNodePerUserLimit", "MaxGRESPerUser"]),
    "MaxTRESPA": ("", ["MaxCpuPerAccount", "MaxMemoryPerAccount", "MaxNodePerAccount", "MaxGRESPerAccount"]),
    "GrpTRES": ("GrpTRES", ["GrpCpuLimit", "GrpMemLimit", "GrpNodeLimit", "GrpGRES"]),
    "MaxJobsPU": ("MaxJobs", ["MaxJobsPerUserLimit"] * 4),
    "GrpJobs": ("GrpJobs", ["GrpJobsLimit"] * 4),
}
# By the start of sbatch's word for a limit on queued jobs: the key of its records, and its own.
_SUBMIT_LIMITS = {
    "AssocMaxSubmit": ("ClusterName", "MaxSubmitJobs"),
    "AssocGrpSubmit": ("ClusterName", "GrpSubmitJobs"),
    "QOSMaxSubmit": ("QOS", "MaxSubmitJobsPU"),
    "QOSGrpSubmit": ("QOS", "GrpSubmitJobs"),
    "MaxSubmitJobsPerAccount": ("QOS", "MaxSubmitJobsPA"),
}


class SiteLimits:
    """Holds jobs, as the site's plug-ins have left them, against one cluster's limits."""

    def __init__(self, client: Client, cluster: str) -> None:
        self._client = client
        self._cluster = cluster
        self._passed: set[tuple[str, ...]] = set()

    def objections(self, job: Fields) -> tuple[str, str]:
        """The limit that it exceeds, and what the nodes seem to lack. One willing partition is enough."""
        demands = tuple(job.get(key, "") for key in _DEMANDS.split())
        if demands in self._passed or "Reservation" in job:
            return "", ""
        found = []
        for name in job.get("Partition", "").split(","):
            partition = next(iter(self._client.show(self._cluster, "PartitionName", "partition", name)), {})
            found.append(
                (self._excess(job, partition), self._lack(job, partition)) if partition else ("", "")
            )
        if all(map(any, found)):
            return min(found)
        self._passed.add(demands)
        return "", ""

    def allows_no_job(self, words: str, account: str) -> bool:
        """Whether the submit limit that sbatch named is 0, so that no job's end will make room."""
        if not (named := [keys for word, keys in _SUBMIT_LIMITS.items() if word in words]):
            return False
        first, key = named[0]
        if first == "QOS":
            text = self._client.ask("scontrol", self._cluster, "--oneliner", "show", "assoc_mgr", "flags=qos")
            counts = re.findall(rf"\b{key}=(\d+)\((\d+)\)", text)
        else:
            values = [record.get(key, "") for record in self._associations(account)]
            counts = re.findall(r"(\d+)\((\d+)\)", " ".join(values))
        # Which of them applies is not known, so any that is full of jobs may be the one.
        full = [int(limit) for limit, used in counts if int(used) >= int(limit)]
        if full or key not in ("MaxSubmitJobs", "MaxSubmitJobsPU"):
            return bool(full) and not any(full)
        return all(row.state.ended for row in self._client.queue(self._cluster).values())

    def _excess(self, job: Fields, partition: Fields) -> str:
        names = [
            name for name in (partition.get("QoS"), job.get("QOS")) if name and name not in ("N/A", "(null)")
        ]
        minutes = (seconds(job.get("TimeMin", "")) or seconds(job.get("TimeLimit", "")) or 0) / 60
        words = next(self._excesses(job, partition, names, minutes), "")
        if words and names:
            # A QOS may lift its partition's limits, or scale the others.
            query = ["--noheader", "--parsable2", "show", "qos", ",".join(names), "format=Flags,LimitFactor"]
            flags = "" if self._cluster else self._client.ask("sacctmgr", "", *query)
            if "|" not in flags or re.search(r"Partition|Relative|\d", flags):
                return ""
        return words

    def _excesses(
        self, job: Fields, partition: Fields, names: Sequence[str], minutes: float
    ) -> Iterator[str]:
        where, total = f"partition {partition['PartitionName']}", _total(job)
        if minutes * 60 > (seconds(partition.get("MaxTime", "")) or math.inf):
            yield f"PartitionTimeLimit (the time limit of {where} is {partition['MaxTime']})"
        if total.get("node", 0) > _amounts(partition.get("MaxNodes", "")).get("", math.inf):
            yield f"PartitionNodeLimit (the node count in {where} is at most {partition['MaxNodes']})"
        if not names or "limits" not in self._client.setting(self._cluster, "AccountingStorageEnforce"):
            return
        if "MEMORY" not in self._client.setting(self._cluster, "SelectTypeParameters"):
            total.pop("mem", None)
        qoses = self._client.show(self._cluster, "QOS", "assoc_mgr", "flags=qos", f"qos={','.join(names)}")
        associations = self._associations(job.get("Account", ""))
        users = [record for record in associations if record.get("UserName")]
        own = [r for r in users if r.get("Partition") == partition["PartitionName"]]
        own = own or [record for record in users if not record.get("Partition")]
        accounts = [record for record in associations if record not in users]
        for key, (association_key, reasons) in _QUOTAS.items():
            asked = total if "TRES" in key else {"": minutes if "Wall" in key else 1}
            for kind, amount in asked.items():
                # A limit in a QOS replaces an association's, and either QOS may outrank the other.
                setters = _setting(qoses, key, kind)
                others = _setting(own + accounts * key.startswith("Grp"), association_key, kind)
                if setters or others:
                    limit, record = max(setters, key=_limit) if setters else min(others, key=_limit)
                    if amount > limit:
                        reason = reasons[["cpu", "mem", "node", kind].index(kind)]
                        yield _over_quota(
                            record, reason, key if setters else association_key, kind, limit, amount
                        )

    def _lack(self, job: Fields, partition: Fields) -> str:
        total, there = _total(job), _amounts(partition.get("TRES", ""))
        where = f"partition {partition['PartitionName']}"
        if short := [kind for kind in total if kind != "billing" and 0 < there.get(kind, 0) < total[kind]]:
            return f"{where} has {short[0]}={there[short[0]]:.0f} in all"
        query = ["--exact", "--noheader", f"--partition={partition['PartitionName']}"]
        kinds = re.findall(
            r"^(\d+)\|(\d+)\|(\d+)\|(.*)",
            self._client.ask("sinfo", self._cluster, *query, "--format=%D|%c|%m|%G"),
            re.MULTILINE,
        )
        needs = _amounts(f"cpu={job.get('MinCPUsNode')},mem={job.get('MinMemoryNode')}")
        needs |= _gres(job.get("TresPerNode", ""))
        fitting = 0
        for count, cpus, memory, gres in kinds:
            has = {"cpu": float(cpus), "mem": float(memory), **_gres(gres)}
            fitting += int(count) * all(has.get(kind, 0) >= amount for kind, amount in needs.items())
        if any(int(count) for count, *_ in kinds) and fitting < total.get("node", 1):
            return f"{fitting or 'none'} of the nodes of {where} could hold it"
        return ""

    def _associations(self, account: str) -> list[dict[str, str]]:
        """Ours, and those of our accounts and of all above them that the site shows."""
        query = ["flags=assoc", f"users={self._client.ask('id', '', '-un').strip()}"]
        query += [f"accounts={account}"] if account else []
        records = self._client.show(self._cluster, "ClusterName", "assoc_mgr", *query)
        ours = [record for record in records if f"({self._client.user})" in record.get("UserName", "")]
        accounts: dict[str, dict[str, str]] = {}
        wanted = {record["Account"] for record in ours}
        while wanted:
            query = ["flags=assoc", f"accounts={','.join(sorted(wanted))}"]
            records = self._client.show(self._cluster, "ClusterName", "assoc_mgr", *query)
            found = {r["Account"]: r for r in records if not r.get("UserName") and r.get("Account") in wanted}
            accounts |= found
            parents = {record.get("ParentAccount", "").partition("(")[0] for record in found.values()}
            wanted = parents - {"", *accounts}
        return ours + list(accounts.values())


def _limit(setting: tuple[float, Fields]) -> float:
    return setting[0]


def _setting(records: Sequence[Fields], key: str, kind: str) -> list[tuple[float, Fields]]:
    return [(limits[kind], r) for r in records if kind in (limits := _amounts(r.get(key, "")))]


def _over_quota(record: Fields, reason: str, key: str, kind: str, limit: float, amount: float) -> str:
    if "QOS" in record:
        owner, prefix = f"QOS {record['QOS'].partition('(')[0]}", "" if "Account" in reason else "QOS"
    else:
        owner, prefix = f"account {record['Account']}", "Assoc"
        reason = reason.replace("Memory", "Mem").replace("PerUser", "")
    unit = " minutes" if "Wall" in key else ""
    has = f"{key}={f'{kind}=' if kind else ''}{limit:.0f}{unit}"
    return f"{prefix}{reason} (by accounting/QOS policy, {owner} has {has}, and it asks for {amount:.0f})"


def _total(job: Fields) -> dict[str, float]:
    total = _amounts(job.get("ReqTRES") or job.get("TRES", ""))
    # Without a request for memory, the figure is a guess.
    if (job.get("MinMemoryNode") or job.get("MinMemoryCPU", "0")) == "0":
        total.pop("mem", None)
    total.pop("billing", None)
    return total


def _amounts(text: str) -> dict[str, float]:
    """Of `cpu=2(0),mem=4G,node=N(0)` or `10`, with memory in megabytes. What has no limit is left out."""
    found = re.findall(r"(?:^|,)(?:([^,=]+)=)?(\d+(?:\.\d+)?)([KMGTP]?)", text)
    return {
        kind: float(number) * 1024.0 ** (" KMGTP".index(unit) - 2 * (kind == "mem") if unit else 0)
        for kind, number, unit in found
    }


def _gres(text: str) -> dict[str, float]:
    """Of `gres:gpu:a100:2` or `gpu:4(S:0,1),gpumem:40G`: the count by name, and by name and type."""
    counts: dict[str, float] = {}
    for item in re.sub(r"\([^)]*\)|gres[:/]|:no_consume", "", text).split(","):
        if match := re.fullmatch(r"([^:=]+)(:[^:=]+)??(?:[:=](\d+[KMGTP]?))?", item, re.IGNORECASE):
            count = _amounts((match[3] or "1").upper())[""]
            for kind in {match[1], match[1] + (match[2] or "")}:
                counts[kind] = counts.get(kind, 0) + count
    return counts
