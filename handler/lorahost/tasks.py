"""What a server does with its model, and the names that other servers have for that."""

from enum import StrEnum


class Task(StrEnum):
    """A value of option.task. All but `GENERATION` run on vLLM's pooling runner."""

    GENERATION = "text-generation"
    EMBEDDING = "text-embedding"
    CLASSIFICATION = "text-classification"

    @property
    def pools(self) -> bool:
        return self is not Task.GENERATION


# DJL takes the names of transformers' pipelines and of vLLM's tasks too.
_OTHER_NAMES = {
    "generate": Task.GENERATION,
    "embed": Task.EMBEDDING,
    "embedding": Task.EMBEDDING,
    "feature-extraction": Task.EMBEDDING,
    "sentence-similarity": Task.EMBEDDING,
    "classify": Task.CLASSIFICATION,
    "score": Task.CLASSIFICATION,
    "sentiment-analysis": Task.CLASSIFICATION,
    "text-ranking": Task.CLASSIFICATION,
}


def task_named(name: str) -> Task | None:
    """None for a name that is no task here, such as `auto`."""
    name = name.strip().lower().replace("_", "-")
    return ({task.value: task for task in Task} | _OTHER_NAMES).get(name)
