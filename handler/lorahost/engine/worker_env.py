"""What the server tells the processes that vLLM starts, before they can take messages."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from lorahost.adapter_features import Feature
from lorahost.checkpoint.stream_plan import BLOCKS_FOR_A_RANK, WeightsFile
from lorahost.settings.environment import variable

# Holds a `WorkerEnv`. Where it is unset, vLLM is running for someone else and the plugin changes nothing.
WORKER_ENV_VARIABLE = "LORAHOST_WORKER_ENV"
# The values of vLLM's `load_format` that choose lorahost's loaders.
SHARDS_FORMAT, FILES_FORMAT = "lorahost_shards", "lorahost_files"


class WorkerEnv(BaseModel):
    """The settings that a worker finds in its environment, and the files that it shares with the server."""

    work: Path
    # The server's process id.
    server: int
    log_format: str = "text"
    # On a CPU: the cores that the user gave each rank, and the number of threads. Either may be left to us.
    cores: list[list[int]] = []
    threads: int | None = None
    # How many data-parallel engines share this machine.
    engines: int = 1
    # This machine's number. Only node 0 has the adapters' files.
    node: int = 0

    @property
    def failure_file(self) -> Path:
        """Where a child process writes the reason that it failed."""
        return self.work / "failure"

    def recorded_failure(self) -> str | None:
        return self.failure_file.read_text() if self.failure_file.exists() else None

    @property
    def weights_file(self) -> Path:
        """Where the server writes the `WeightsLocation`."""
        return self.work / "weights.json"

    def claim_rank(self, ranks: int) -> int | None:
        """A number below `ranks` that no other caller on this machine gets. None once all are taken."""
        for rank in range(ranks):
            with suppress(FileExistsError):
                (self.work / f"rank-{rank}").touch(exist_ok=False)
                return rank
        return None

    @property
    def timing_file(self) -> Path:
        """Where a worker writes how many seconds its weights took to load."""
        return self.work / "load-seconds"


class WeightsLocation(BaseModel):
    """Where a worker's loader finds the weights."""

    location: str
    # The safetensors files to stream from there, if it is an unsharded model in S3.
    files: list[WeightsFile] = []
    # The size of the ring buffer that they pass through. Its path, and how many ranks share it.
    ring_blocks: int = BLOCKS_FOR_A_RANK
    ring: str | None = None
    ranks: int = 1
    # The path of the shared memory that chunks were prefetched into.
    prefetched: str | None = None


class SlotConfig(BaseModel):
    """What each worker reserves for adapters, beyond what vLLM's own LoRA settings say.

    It travels in vLLM's `additional_config`, and so is part of the key of vLLM's compile cache.
    """

    version: str
    vocab_size: int
    features: list[Feature]
    expert_rank: int
    embedding_rank: int
    token_rows: int
    vocabulary_slots: int
    takes_images: bool = False

    @classmethod
    def of(cls, additional_config: object) -> Self | None:
        """Reads it from vLLM's `additional_config`. None where adapters are off."""
        found = additional_config.get("lorahost") if isinstance(additional_config, dict) else None
        return cls.model_validate(found) if found else None


class SlotPlan(BaseModel):
    """The sizes of the slots. Start-up adapters bear on them, so node 0 decides them for all nodes."""

    rank: int
    config: SlotConfig


def current_worker_env() -> WorkerEnv | None:
    text = variable(WORKER_ENV_VARIABLE)
    return WorkerEnv.model_validate_json(text) if text else None
