"""Makes models and adapters once, under build/tasks, and what all of their recipes share."""

import hashlib
import inspect
import shutil
import tempfile
from functools import wraps
from importlib import metadata
from pathlib import Path

import torch
import transformers
from filelock import FileLock
from huggingface_hub import snapshot_download

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1] / "build/tasks"
_LIBRARIES = ("torch", "transformers", "peft", "sentence-transformers")
_SHARED_SOURCES = (Path(__file__), _HERE / "texts.py", _HERE / "bases.py", _HERE.parent / "support/models.py")


def kept(make):
    """Turns `make(folder, *words)` into a function of the words that returns the folder. Never change that.

    It is made anew when its source or a library changes.
    """
    sources = [path.read_text() for path in (Path(inspect.getfile(make)), *_SHARED_SOURCES)]
    key = hashlib.sha256(repr([sources, *map(metadata.version, _LIBRARIES)]).encode()).hexdigest()[:12]

    @wraps(make)
    def folder_of(*words):
        folder = _ROOT / key / "-".join([make.__name__, *words])
        done = folder.with_name(f"{folder.name}.done")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                transformers.logging.disable_progress_bar()
                make(folder, *words)
                done.touch()
        return folder

    return folder_of


def download(repository):
    return snapshot_download(repository, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


@torch.no_grad()
def stand_in_for_training(model, step, other_step=0.03):
    """Moves all that a trainer would. The steps are deviations: for LoRA's B, and for the rest."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.add_(torch.randn_like(parameter) * (step if "lora_B" in name else other_step))


def train(trainer_class, arguments_class, model, dataset, learning_rate, steps=6, **options):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = arguments_class(
            scratch,
            max_steps=steps,
            learning_rate=learning_rate,
            per_device_train_batch_size=5,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trainer_class(model=model, args=arguments, train_dataset=dataset, **options)
        assert trainer.train().global_step == steps
    model.eval()
    return trainer


def assert_reloads(trained, reloaded):
    """A reference is read from the saved files, so they must hold all that was trained."""
    torch.testing.assert_close(reloaded, trained, atol=1e-4, rtol=0)
