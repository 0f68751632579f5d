"""A server's own copy of the cache: restored while it imports, and saved once it is ready."""

import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lorahost.errors import SettingsError, StorageError
from lorahost.preparer.process import PreparerConfig
from lorahost.startup.compile_cache.key import cache_name
from lorahost.storage.locations import normalise

log = logging.getLogger(__name__)

# How long start-up waits for a cache once it has nothing else to do.
PATIENCE_SECONDS = 30
# Each tool's variable, and its folder in the cache.
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}
# What vLLM writes when it has compiled or profiled a model, rather than loaded the result.
_RESULTS = ("vllm/torch_compile_cache/torch_aot_compile/*/rank_*/model", "vllm/startup_plan/*.json")


class CompileCache:
    """The server's handle on the cache. Without option.compile_cache, it does nothing."""

    def __init__(self, config: PreparerConfig) -> None:
        """Starts restoring. Call it before torch is imported, as it sets the tools' variables."""
        self._settings, self._root = config.settings, config.work / "compiled"
        self._restored = config.work / "restored"
        self._transfer: subprocess.Popen[bytes] | None = None
        # The time of each result that was restored. None if no cache was.
        self._restored_results: dict[Path, int] | None = None
        self._name: str | None = None
        if self._settings.compile_cache is None:
            return
        try:
            normalise(self._settings.compile_cache)
        except StorageError as error:
            raise SettingsError(f"option.compile_cache: {error}") from None
        try:
            self._name = cache_name(self._settings, config.model, has_adapters=config.adapters is not None)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning(
                "option.compile_cache is not used, as the hardware could not be identified: %s", error
            )
            return
        self._root.mkdir()
        os.environ.update({variable: str(self._root / folder) for variable, folder in _FOLDERS.items()})
        os.environ.setdefault("VLLM_ENABLE_STARTUP_PLAN", "1")
        self._start("restore", self._restored)

    def finish_restoring(self) -> None:
        if self._transfer is None:
            return
        try:
            self._transfer.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self.close()
            log.warning("The compile cache did not arrive within %d s, so it is not used.", PATIENCE_SECONDS)
        if self._restored.exists():
            # File by file, as importing the tools has made some of their folders.
            for path in [path for path in self._restored.rglob("*") if path.is_file()]:
                os.renames(path, self._root / path.relative_to(self._restored))
            _repoint_triton_groups(self._root)
            self._restored_results = self._results()

    def save_if_new(self) -> None:
        """Saves in the background, unless vLLM found all that it needed in the restored cache.

        Call it while the engine is idle. A request could have a compiler write half of a file.
        """
        if not self._name or self._results() == self._restored_results:
            return
        try:
            snapshot = shutil.copytree(self._root, self._root.with_name("to-save"), copy_function=os.link)
        except OSError as error:
            log.warning("Could not save the compile cache, which only costs time: %s", error)
        else:
            self._start("save", snapshot)

    def close(self) -> None:
        if self._transfer:
            self._transfer.kill()
            self._transfer.wait()

    def _results(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for pattern in _RESULTS for path in self._root.glob(pattern)}

    def _start(self, action: str, folder: Path) -> None:
        words = [action, self._settings.compile_cache, self._name, folder, self._settings.log_format]
        module = "lorahost.startup.compile_cache.transfer"
        self._transfer = subprocess.Popen([sys.executable, "-m", module, *map(str, words)], stdout=2)


def _repoint_triton_groups(root: Path) -> None:
    """Triton lists a kernel's files by absolute path, and would compile it again in any other folder."""
    for group in root.rglob("__grp__*.json"):
        # Triton takes a file that it cannot read for a miss.
        with suppress(ValueError, KeyError):
            paths = json.loads(group.read_text())["child_paths"]
            moved = {name: str(group.with_name(Path(path).name)) for name, path in paths.items()}
            group.write_text(json.dumps({"child_paths": moved}))
