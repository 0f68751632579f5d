import re
import uuid

import boto3
import pytest
from moto.sagemaker.models import SageMakerModelBackend
from typer.testing import CliRunner

from lorahost.deploy import account
from lorahost.deploy.subcommands import app
from lorahost.storage import s3
from tests.deploy import folders
from tests.deploy.components import Components

IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/lorahost:gpu"
ROLE = "arn:aws:iam::123456789012:role/lorahost-endpoint"


class Deployment:
    """Runs `lorahost deploy` for one name, and looks at what that left in AWS."""

    def __init__(self, name, folder, bucket):
        self.name, self.base, self.folder, self.bucket = name, f"{name}-base", folder, bucket
        self.sagemaker = account.connect().clients["sagemaker"]

    def run(self, *arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--name", self.name], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    def deploy(self, *more):
        required = ["--image", IMAGE, "--role", ROLE, "--bucket", self.bucket]
        return self.run(self.folder, *required, "--instance-type", "ml.g4dn.xlarge", *more)

    def files(self, prefix=None):
        return {entry.name for entry in s3.S3Storage(prefix or self.bucket).entries(20)}

    def resources(self):
        kinds = {
            "list_models": "Model",
            "list_endpoint_configs": "EndpointConfig",
            "list_endpoints": "Endpoint",
        }
        return [
            (kind, found[f"{kind}Name"])
            for operation, kind in kinds.items()
            for found in getattr(self.sagemaker, operation)()[f"{kind}s"]
            if found[f"{kind}Name"].startswith(self.name)
        ]

    def container(self):
        component = self.sagemaker.describe_inference_component(InferenceComponentName=self.base)
        return self.sagemaker.describe_model(ModelName=component["Specification"]["ModelName"])[
            "PrimaryContainer"
        ]


@pytest.fixture
def aws(monkeypatch):
    """moto, with the calls that it lacks."""

    def drop_empty(parsed, **_):
        # moto sends {} for a structure that was not given, which the SDK rightly rejects.
        for key in [key for key, value in parsed.items() if value == {}]:
            del parsed[key]

    # moto wants a model in every variant, and a variant for inference components names none.
    monkeypatch.setattr(SageMakerModelBackend, "validate_production_variants", lambda *_: None)
    fake, clients = Components(), account.connect().clients
    hooks = [
        (clients["sagemaker"], "before-call", fake.answer),
        (clients["sagemaker"], "after-call", drop_empty),
        (clients["autoscaling"], "before-call", fake.answer),
    ]
    for client, event, hook in hooks:
        client.meta.events.register(event, hook)
    yield fake
    for client, event, hook in hooks:
        client.meta.events.unregister(event, hook)


@pytest.fixture
def uploads():
    """The keys of the objects whose bytes were sent to S3, indexes aside."""
    keys = []

    def note(params, **_):
        if not re.search(r"/[0-9a-f]{16}\.json$", params["Key"]):
            keys.append(params["Key"].rpartition("/")[2])

    s3.client().meta.events.register("provide-client-params.s3.PutObject", note)
    yield keys
    s3.client().meta.events.unregister("provide-client-params.s3.PutObject", note)


@pytest.fixture
def site(tmp_path, prefix, monkeypatch):
    monkeypatch.setattr(account, "POLL_SECONDS", 0)
    return Deployment(f"llm{uuid.uuid4().hex[:8]}", folders.sharded(tmp_path / "model"), prefix)


@pytest.fixture
def log(site):
    def write(*lines):
        logs, group = boto3.client("logs"), f"/aws/sagemaker/InferenceComponents/{site.base}"
        logs.create_log_group(logGroupName=group)
        logs.create_log_stream(logGroupName=group, logStreamName="copy")
        now = logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"][0]["creationTime"]
        events = [{"timestamp": now, "message": line} for line in lines]
        logs.put_log_events(logGroupName=group, logStreamName="copy", logEvents=events)

    return write
