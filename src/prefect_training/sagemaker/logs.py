"""A training job's log in CloudWatch: one stream for each instance."""

import json
import re
from typing import Any

from prefect_training.sagemaker.aws import Aws, Json, Refused, explained

GROUP = "/aws/sagemaker/TrainingJobs"
# AWS's toolkit writes some tens of lines after a script's last.
_TAIL_EVENTS = 100
_TOOLKITS_PREFACE = re.compile(rb"\A.*\nInvoking script with the following command:\s+[^\n]*\n", re.DOTALL)


def location(aws: Aws, job_name: str) -> str:
    return f"CloudWatch {aws.region} {GROUP}/{job_name}"


def read(aws: Aws, job_name: str, cursor: str | None) -> tuple[bytes, str]:
    """The next page of each stream. The cursor holds each stream's token."""
    tokens: dict[str, str] = json.loads(cursor or "{}")
    events: list[Json] = []
    try:
        for stream in _streams(aws, job_name):
            while True:
                position = {"nextToken": tokens[stream]} if stream in tokens else {}
                page = _call(aws, "get_log_events", logStreamName=stream, startFromHead=True, **position)
                events += page["events"]
                # A page may be empty though more follow; only the same token again marks the end.
                at_end = page["nextForwardToken"] == tokens.get(stream)
                tokens[stream] = page["nextForwardToken"]
                if page["events"] or at_end:
                    break
    except Refused as refusal:
        # The job matters more than its log, so this is said once and the wait goes on.
        events += [] if "" in tokens else [{"timestamp": 0, "message": str(refusal)}]
        tokens[""] = "refused"
    return _text(events), json.dumps(tokens)


def tail(aws: Aws, job_name: str) -> bytes:
    try:
        pages = [
            _call(aws, "get_log_events", logStreamName=stream, startFromHead=False, limit=_TAIL_EVENTS)
            for stream in _streams(aws, job_name)
        ]
    except Refused as refusal:
        return str(refusal).encode()
    text = _text([event for page in pages for event in page["events"]])
    return _TOOLKITS_PREFACE.sub(b"", text, count=1)


def _streams(aws: Aws, job_name: str) -> list[str]:
    try:
        with explained(f"find the log of {job_name}"):
            paginator = aws.client("logs").get_paginator("describe_log_streams")
            pages = paginator.paginate(logGroupName=GROUP, logStreamNamePrefix=f"{job_name}/")
            return list(pages.search("logStreams[].logStreamName"))
    except Refused as refusal:
        # The account's first job makes the group.
        if refusal.code != "ResourceNotFoundException":
            raise
        return []


def _call(aws: Aws, operation: str, **request: Any) -> Json:
    with explained(f"read the log {request['logStreamName']}"):
        return dict(getattr(aws.client("logs"), operation)(logGroupName=GROUP, **request))


def _text(events: list[Json]) -> bytes:
    # SageMaker writes a carriage return as #015 and a tab as #011.
    lines = (f"{event['message']}\n" for event in sorted(events, key=lambda event: event["timestamp"]))
    return "".join(lines).replace("#015", "\r").replace("#011", "\t").replace("#033", "\x1b").encode()
