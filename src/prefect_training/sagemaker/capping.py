"""Holding the tuning service to `max_cost`: it gets only as many trials as could be paid for at worst."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from prefect_training.errors import InvalidInput
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.spending import OverTheCap, Spending
from prefect_training.sagemaker.aws import Aws, Json
from prefect_training.sagemaker.names import job_name
from prefect_training.sagemaker.prices import cost_of, instance_count, most_seconds, price_of
from prefect_training.sagemaker.results import TuningJob, trial_records
from prefect_training.sagemaker.service import tuning_jobs
from prefect_training.sagemaker.statuses import trial_counts
from prefect_training.tuning.result import TuningResult

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Allowance:
    """What a cap leaves for one tuning job."""

    cap: float
    # By the search's earlier tuning jobs, which have all ended, and for its requirements.
    spent: float
    worst_trial: float

    def covers(self, trials: int) -> bool:
        return self.spent + trials * self.worst_trial <= self.cap + _ROUNDING

    def trials_of(self, wanted: int, *, is_grid: bool) -> int:
        if self.covers(wanted):
            return wanted
        if is_grid or not self.covers(1):
            what = f"the grid's {wanted} trials, which SageMaker runs whole," if is_grid else "one trial"
            worst = self.worst_trial * (wanted if is_grid else 1)
            raise OverTheCap(
                f"max_cost: {self.cap:g}{f', of which {self.spent:.4g} is taken,' * bool(self.spent)} does "
                f"not cover the {worst:.4g} that {what} can cost at the time limit. "
                "Raise max_cost, or lower resources.time_limit."
            )
        return int((self.cap + _ROUNDING - self.spent) / self.worst_trial)


def allowance(aws: Aws, cap: float, trial: Json, attempt: Attempt, spent: float) -> Allowance:
    """`trial` is the definition of this attempt's trials. Jobs that were started over count too, and so
    does what was `spent` besides."""
    for number in range(1, attempt.number):
        if reply := tuning_jobs(aws).describe(job_name(attempt.model_copy(update={"number": number}))):
            for record in trial_records(TuningJob(aws, reply)):
                cost = cost_of(aws, record) if record else None
                spent += _worst(aws, record or trial) if cost is None else cost
    return Allowance(cap, spent, _worst(aws, trial))


def worst_trial(job: TuningJob) -> float:
    """For showing, where a price that is not known is no error."""
    with suppress(InvalidInput):
        return _worst(job.aws, job.reply["TrainingJobDefinition"])
    return 0


def with_costs(result: TuningResult, job: TuningJob, spending: Spending, cap: float | None) -> TuningResult:
    """With the bill for its requirements, and what the cap holds for the trials that have yet to end."""
    reserved = spending.reserved
    if cap and job.reply["HyperParameterTuningJobStatus"] in ("InProgress", "Stopping"):
        counts = trial_counts(job.reply)
        reserved += max(0, trials_in(job.reply) - sum(counts.values()) + counts["running"]) * worst_trial(job)
    update = {"cost": result.cost + spending.spent, "reserved": reserved, "max_cost": cap}
    return result.model_copy(update=update)


def trials_in(job: Json) -> int:
    """How many a request of ours, or the job that it made, may run."""
    return int(job["HyperParameterTuningJobConfig"]["ResourceLimits"]["MaxNumberOfTrainingJobs"])


def require_bounds(aws: Aws, instance_types: Sequence[str], resources: Resources) -> None:
    """Under a cap. The default limit would hold a day's price for each job, and leave most of it unspent."""
    if max(_price(aws, name) for name in instance_types) and not resources.time_limit:
        raise InvalidInput(
            "max_cost: with no time limit, each job on SageMaker could be billed for a whole day. "
            "Set resources.time_limit."
        )


def _worst(aws: Aws, job: Json) -> float:
    return _price(aws, job["ResourceConfig"]["InstanceType"]) * instance_count(job) * most_seconds(job) / 3600


def _price(aws: Aws, instance_type: str) -> float:
    if (price := price_of(aws, instance_type)) is None:
        raise InvalidInput(
            f"max_cost: the price of {instance_type} in {aws.region} is not known. "
            "Set the block's price_per_hour, or allow the worker pricing:GetProducts."
        )
    return price
