"""The smallest request that a deployment answers."""

import json

from lorahost.tasks import Task


def sample_body(task: Task, *, tokens: int) -> str:
    """JSON that is Python too. `tokens` is how many to generate, if the task does that."""
    return json.dumps(
        {"inputs": "Hello"} | ({} if task.pools else {"parameters": {"max_new_tokens": tokens}})
    )
