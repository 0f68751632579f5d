import os
import uuid

import pytest
from hypothesis import settings

from tests.support.environment import isolate

# Tiny models gain nothing from more, and spinning threads crawl on a busy machine.
isolate(OMP_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def aws_endpoint():
    """moto's server on loopback. Every AWS client of the tests, and of servers they start, goes to it."""
    from tests.support.moto_server import start_moto

    server = start_moto()
    yield os.environ["AWS_ENDPOINT_URL"]
    server.stop()


@pytest.fixture(scope="session")
def bucket(aws_endpoint):
    import boto3

    boto3.client("s3").create_bucket(Bucket="tests")
    return "s3://tests"


@pytest.fixture
def prefix(bucket):
    return f"{bucket}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen2") is the folder of a tiny model of that family, shared by all tests: never change it."""
    from tests.support.models import make_model

    root = tmp_path_factory.mktemp("tiny")
    return lambda family: root / family if (root / family).exists() else make_model(root / family, family)
