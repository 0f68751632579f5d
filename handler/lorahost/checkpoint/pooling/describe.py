"""A pooler in words, as rows of the table that `lorahost check` prints."""

from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.errors import safe_repr
from lorahost.tasks import Task


def describe_pooler(config: PoolerConfig) -> list[tuple[str, str]]:
    steps = [" + ".join(config.modes), *(layer.kind for layer in config.layers)]
    rows = [("Pooling", ", then ".join(steps))]
    if config.task is Task.EMBEDDING:
        rows.append(("Dimensions", f"{config.size:,}"))
    else:
        rows.append(("Labels", f"{config.size:,}: {safe_repr(list(config.labels))}"))
        if config.problem_type:
            rows.append(("Problem", config.problem_type))
        if config.activation:
            rows.append(("Activation", config.activation))
    if config.max_tokens:
        rows.append(("Inputs", f"up to {config.max_tokens:,} tokens"))
    if names := [name for name, text in config.prompts.items() if text]:
        default = "" if config.default_prompt is None else f"; by default {safe_repr(config.default_prompt)}"
        rows.append(
            ("Prompts", f"{safe_repr(names)}{default}{'' if config.include_prompt else '; not pooled'}")
        )
    return rows
