"""The HTTP side of the stand-in: routing, SageMaker's JSON protocol, a record of calls, and faults."""

import itertools
import json
import logging
import socket
import threading
from collections import defaultdict
from contextlib import nullcontext

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from prefect_training.blocks import SageMaker
from tests.support.aws.rules import ACCOUNT, REGION, ServiceError, validate_reply, validate_request
from tests.support.aws.sagemaker import StandIn

ROLE = f"arn:aws:iam::{ACCOUNT}:role/training"
# Named, so that a test need not import the SDK to look one up.
IMAGE = f"{ACCOUNT}.dkr.ecr.{REGION}.amazonaws.com/trainer:1"
LOST_REPLY = object()


class Cloud:
    def __init__(self, folder):
        self._folder = folder
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._route, threaded=True)
        self._accounts = itertools.count()
        self._conditional_put = threading.Lock()
        self.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}", "AWS_DEFAULT_REGION": REGION}
        self._session = boto3.Session(region_name=REGION)
        self.s3, self.logs, self.client = (
            self._session.client(name, endpoint_url=self.env["AWS_ENDPOINT_URL"])
            for name in ("s3", "logs", "sagemaker")
        )
        self.sagemaker = None

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.reset()
        return self

    def __exit__(self, *_):
        self.sagemaker.close()
        self._server.shutdown()

    def reset(self):
        if self.sagemaker:
            self.sagemaker.close()
        number = next(self._accounts)
        # Each SageMaker or CloudWatch call by its operation, and each S3 call as "METHOD /bucket/key".
        self.calls = []
        self.access_keys = set()
        self._faults = defaultdict(list)
        self.bucket = self.make_bucket(f"bucket-{number}")
        self.sagemaker = StandIn(self, self._folder / str(number))

    def make_bucket(self, name, region=REGION):
        s3 = self._session.client("s3", region, endpoint_url=self.env["AWS_ENDPOINT_URL"])
        s3.create_bucket(Bucket=name, CreateBucketConfiguration={"LocationConstraint": region})
        return name

    def block(self, **fields):
        usual = {"output_uri": f"s3://{self.bucket}/work", "image": IMAGE, "poll_interval": "0.1s"}
        return SageMaker(role_arn=ROLE, **usual | fields)

    def put(self, key, content=b"data"):
        self.s3.put_object(Bucket=self.bucket, Key=key, Body=content)
        return f"s3://{self.bucket}/{key}"

    def keys(self, prefix="", bucket=None):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket or self.bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def refuse(self, operation, code, message="No.", times=1):
        self._faults[operation] += [ServiceError(code, message)] * times

    def throttle(self, operation, times):
        self.refuse(operation, "ThrottlingException", "Rate exceeded", times)

    def lose_reply(self, operation, times=1):
        """The call takes effect, and then the connection drops."""
        self._faults[operation] += [LOST_REPLY] * times

    def _route(self, environ, start_response):
        service, _, operation = environ.get("HTTP_X_AMZ_TARGET", "").partition(".")
        self.calls.append(operation or f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}")
        self.access_keys.add(
            environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
        )
        fault = self._faults[operation].pop(0) if self._faults[operation] else None
        if service != "SageMaker" and not fault:
            # S3 decides between racing conditional puts, and moto does not.
            with self._conditional_put if "HTTP_IF_NONE_MATCH" in environ else nullcontext():
                return self._moto(environ, start_response)
        request = json.loads(Request(environ).get_data())
        try:
            if isinstance(fault, ServiceError):
                raise fault
            validate_request(operation, request)
            with self.sagemaker.lock:
                reply = validate_reply(operation, getattr(self.sagemaker, operation)(request))
                status, body = 200, json.dumps(reply)
        except ServiceError as error:
            status, body = 400, json.dumps({"__type": error.args[0], "Message": error.args[1]})
        if fault is LOST_REPLY:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return Response(body, status, content_type="application/x-amz-json-1.1")(environ, start_response)
