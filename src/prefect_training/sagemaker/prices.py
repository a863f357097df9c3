"""What an instance costs, and for how long a job is billed."""

import json
import math
from contextlib import suppress

from prefect_training.errors import TrainingError
from prefect_training.sagemaker.aws import Aws, Json, explained
from prefect_training.sagemaker.patience import since_end

# A job is billed past its time limit: for two minutes' grace, and while its model is uploaded.
SECONDS_TO_STOP = 600
_WARM = ("InUse", "Available")


def price_of(aws: Aws, instance_type: str) -> float | None:
    """For one instance and hour, on demand. Spot jobs have the same price, and are billed for less time."""
    settings = aws.settings
    own = settings.hourly_price if aws.price_per_hour is None else aws.price_per_hour
    is_fallback = instance_type in settings.fallback_instance_types
    if own is not None and (
        instance_type == settings.instance_type or not (settings.instance_type or is_fallback)
    ):
        return own
    if instance_type not in aws.listed_prices:
        aws.listed_prices[instance_type] = _listed(aws, instance_type)
    # The block's price may be that of a far smaller type, so it is a last resort.
    return aws.listed_prices[instance_type] or (own if is_fallback else None)


def most_seconds(request: Json) -> float:
    """For a trial of a tuning job. SageMaker's own retries share one time limit."""
    runs = 1 + request.get("RetryStrategy", {}).get("MaximumRetryAttempts", 0)
    return float(request["StoppingCondition"]["MaxRuntimeInSeconds"] + runs * SECONDS_TO_STOP)


def billed_seconds(job: Json) -> float:
    """For each of its instances. Infinite if it ran, and AWS does not say for how long."""
    ran: float = job.get("TrainingTimeInSeconds", math.inf if "TrainingStartTime" in job else 0)
    pool = job.get("WarmPoolStatus", {})
    retained = pool.get("ResourceRetainedBillableTimeInSeconds", 0)
    warm = _keep_alive(job) if pool.get("Status") in _WARM else retained
    return float(job.get("BillableTimeInSeconds", ran)) + int(warm)


def is_warm(job: Json) -> bool:
    """Whether its pool is still billed. Long after its keep-alive it is not, whatever the reply says."""
    if job.get("WarmPoolStatus", {}).get("Status") not in _WARM:
        return False
    has_ended = job["TrainingJobStatus"] not in ("InProgress", "Stopping")
    return not (has_ended and since_end(job) > _keep_alive(job) + SECONDS_TO_STOP)


def instance_count(job: Json) -> int:
    resources = job.get("ResourceConfig", {})
    return sum(group.get("InstanceCount", 0) for group in resources.get("InstanceGroups") or [resources]) or 1


def cost_of(aws: Aws, job: Json) -> float | None:
    """None while it runs, and where its price is not known."""
    if not (seconds := billed_seconds(job)):
        return 0
    instance_type = job.get("ResourceConfig", {}).get("InstanceType")
    price = price_of(aws, instance_type) if instance_type and math.isfinite(seconds) else None
    return None if price is None else price * instance_count(job) * seconds / 3600


def _keep_alive(job: Json) -> int:
    return int(job["ResourceConfig"].get("KeepAlivePeriodInSeconds", 0))


def _listed(aws: Aws, instance_type: str) -> float | None:
    """In US dollars. Without a cap nothing depends on it, so no failure to learn it is an error."""
    # China and GovCloud are accounts apart, whose keys the list does not take.
    if not aws.settings.role_arn.startswith("arn:aws:"):
        return None
    wanted = {"regionCode": aws.region, "instanceName": instance_type, "component": "Training"}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    with suppress(TrainingError), explained(f"list the price of {instance_type}"):
        reply = aws.client("pricing").get_products(ServiceCode="AmazonSageMaker", Filters=filters)
        prices = [
            float(dimension["pricePerUnit"].get("USD", 0))
            for product in map(json.loads, reply["PriceList"])
            for term in product["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
        ]
        # A free tier is listed too, at 0.
        return max(prices, default=0) or None
    return None
