"""The code that `deploy` prints, to call what it has made."""

from lorahost.deploy.sample_body import sample_body
from lorahost.tasks import Task

_KEY = """\n    CustomAttributes="x-api-key=" + os.environ["LORAHOST_API_KEY"],"""


def invocation(region: str, endpoint: str, component: str | None, task: Task, *, with_key: bool) -> str:
    """Without a component, the endpoint is asynchronous. The key itself is never printed."""
    method, result = ("invoke_endpoint", 'json.load(reply["Body"])')
    if component is None:
        method, result = ("invoke_endpoint_async", 'reply["OutputLocation"]')
    named = f'\n    InferenceComponentName="{component}",' if component else ""
    return f"""Call it:

import json, {"os, " if with_key else ""}boto3
reply = boto3.client("sagemaker-runtime", region_name="{region}").{method}(
    EndpointName="{endpoint}",{named}{_KEY if with_key else ""}
    ContentType="application/json",
    Body=json.dumps({sample_body(task, tokens=32)}),
)
print({result})"""


def without_head(endpoint: str, *, has_components: bool) -> str:
    """What to do before calling a base that is to classify and has no head."""
    how = (
        f"Add one: lorahost deploy add-adapter NAME SOURCE --name {endpoint}"
        if has_components
        else 'Name one in each body: {"inputs": "Hello", "adapters": "NAME"}'
    )
    return f"A base without a head of its own classifies only with an adapter. {how}"
