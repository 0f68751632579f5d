"""What the server tells the processes that vLLM starts."""

from pathlib import Path

from pydantic import BaseModel

from lorahost.settings.environment import variable
from lorahost.settings.schema import Feature

# Holds the plan. Where it is unset, vLLM is running for someone else and the plugin changes nothing.
WORKER_ENV_VARIABLE = "LORAHOST_ENGINE_PLAN"


class WorkerEnv(BaseModel):
    work: Path
    # The id of the process that the others are children of.
    server: int
    log_format: str = "text"
    # The cores that the user gave each rank, and the number of threads; either may be left to us.
    cores: list[list[int]] = []
    may_bind: bool = True
    threads: int | None = None

    @property
    def failure_file(self) -> Path:
        """Where a child process leaves the reason that it failed."""
        return self.work / "failure"

    @property
    def weights_file(self) -> Path:
        return self.work / "weights.json"

    @property
    def timing_file(self) -> Path:
        return self.work / "load-seconds"


class WeightsLocation(BaseModel):
    """Where the loader finds the weights."""

    location: str
    files: list[str] = []
    prefetched: str | None = None


class SlotConfig(BaseModel):
    """What each worker reserves for adapters. It is part of the key of vLLM's compile cache."""

    version: str
    embedding: str
    head: str
    vocab_size: int
    features: list[Feature]
    token_rows: int
    vocabulary_slots: int


def current_worker_env() -> WorkerEnv | None:
    text = variable(WORKER_ENV_VARIABLE)
    return WorkerEnv.model_validate_json(text) if text else None
