"""What preparing an adapter may ask of the base model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.checkpoint.layout import Layout, read_layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.pooling.base_pooler import read_base_pooler
from lorahost.checkpoint.pooling.head_tensors import read_head_tensors
from lorahost.checkpoint.pooling.pooler import Pooler
from lorahost.settings import Settings
from lorahost.storage import Storage
from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BaseCheckpoint:
    """The base model as a conversion may read it: its layout, its small files and its weights."""

    layout: Layout
    # Holds the base's config and tokenizer.
    folder: Path
    # A whole parameter by its transformers name, such as `lm_head.weight`, in its stored type. None if
    # the base keeps it quantised. It may be fetched from S3, so plain adapters never call this.
    read_weight: Callable[[str], "Tensor | None"]
    takes_images: bool = False
    # What it is known as, of which those that are hub ids are compared with an adapter's config.
    names: tuple[str, ...] = ()
    task: Task = Task.GENERATION
    # As `read_base_pooler` gives it.
    pooler: Pooler | None = None
    # Where it classifies: the names of its tensors after the backbone, which `read_weight` gives too.
    head_names: frozenset[str] = frozenset()


def open_base(settings: Settings, model: ModelFiles, staged: Path) -> BaseCheckpoint:
    # Deferred, because it imports torch.
    from lorahost.checkpoint.base_weights import BaseWeights

    layout = read_layout(staged, trust_remote_code=settings.trust_remote_code, pools=model.task.pools)
    weights = BaseWeights(model, staged, layout)
    # A folder's name says nothing, and a relative one could pass for a hub id.
    on_hub = None if isinstance(model.source, Storage) else settings.model_source
    names = (on_hub, model.manifest.hub_id if model.manifest else None, settings.served_model_name)
    head = read_head_tensors(model, staged) if model.task is Task.CLASSIFICATION else {}
    return BaseCheckpoint(
        weights.resolved_layout(),
        staged,
        lambda name: head[name] if name in head else weights.read(name),
        settings.takes_images,
        tuple(filter(None, names)),
        model.task,
        read_base_pooler(model, staged),
        frozenset(head),
    )
