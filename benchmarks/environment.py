"""The variables under which everything is measured."""

import os
from collections.abc import Collection


def isolate(keep: Collection[str] = ()) -> None:
    """Drops the caller's settings and AWS account, and turns off all reporting."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "OPTION_", "SAGEMAKER_"))]:
        if name not in keep:
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        VLLM_NO_USAGE_STATS="1",
        VLLM_LOGGING_LEVEL="ERROR",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
    )
