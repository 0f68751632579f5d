"""The settings that a deployed server runs with, read back from its model in SageMaker and S3."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from lorahost.adapters.sources.discovery import FOLDER
from lorahost.checkpoint.model_config import parse_config
from lorahost.deploy.account import Account, Description, ResourceKind
from lorahost.deploy.deploy_error import DeployError
from lorahost.settings import Settings, load_settings
from lorahost.settings.properties import FILE_NAME
from lorahost.storage import open_storage
from lorahost.tasks import Task

_DEEPEST = 8
_LARGEST_FILE = 16 * 2**20


class DeployedServer(NamedTuple):
    """What can be known of a server without calling it."""

    settings: Settings
    # The base's config.json. It is empty unless the model is at the top of the deployed folder.
    config: dict[str, Any]
    # Whether files that are not looked at may widen the limits that no option sets: adapters that the
    # server starts with, or the properties of a model in S3.
    may_allow_more: bool

    @property
    def task(self) -> Task:
        """`deploy` sets the option for any task but generation, as the model may be out of sight later."""
        return self.settings.task or Task.GENERATION


def read_deployed_server(account: Account, base: Description) -> DeployedServer:
    name = base["Specification"]["ModelName"]
    model = account.describe(ResourceKind.model, name)
    if not model:
        raise DeployError(f"The model {name}, which has the settings, is gone. Run `lorahost deploy` again.")
    container, files, config = model["PrimaryContainer"], [], None
    with tempfile.TemporaryDirectory() as folder:
        if source := container.get("ModelDataSource"):
            storage = open_storage(source["S3DataSource"]["S3Uri"])
            files = [entry.name for entry in storage.entries(_DEEPEST)]
            for file in files:
                if file.lower() == FILE_NAME:
                    Path(folder, file).write_bytes(storage.read(file, _LARGEST_FILE) or b"")
            config = storage.read("config.json", _LARGEST_FILE) if "config.json" in files else None
        settings = load_settings(Path(folder), variables=container.get("Environment", {})).settings
    has_adapters = settings.lora_adapters or any(FOLDER in file.split("/") for file in files)
    return DeployedServer(
        settings,
        parse_config(config) if config and not settings.model_id else {},
        bool(has_adapters) or "://" in (settings.model_id or ""),
    )
