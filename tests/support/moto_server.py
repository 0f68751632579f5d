"""moto's stand-in for AWS, for the tests and for the benchmarks that do not time S3."""

import logging
import os
import threading

import boto3
from moto.s3.responses import S3Response
from moto.server import ThreadedMotoServer

_put_object, _writing = S3Response.put_object, threading.Lock()


def _put_atomically(response):
    """moto checks a write's condition and stores it in two steps, so two racing writers could both win."""
    with _writing:
        return _put_object(response)


def start_moto(*buckets):
    """Starts it on loopback with these buckets. Every AWS client from now on goes to it."""
    S3Response.put_object = _put_atomically
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for bucket in buckets:
        boto3.client("s3").create_bucket(Bucket=bucket)
    return server
