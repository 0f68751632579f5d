"""option.compile_cache without an engine: its key, its file, and every way for it to fail."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from lorahost.checkpoint.model_files import open_model
from lorahost.errors import SettingsError, StorageError
from lorahost.preparer.process import PreparerConfig
from lorahost.settings import load_settings
from lorahost.startup.compile_cache import archive, key, replica
from lorahost.storage import open_storage
from tests.support.server import together, until
from tests.support.stand_ins import FaultyS3

MODEL = Path(__file__).parent / "stored/shards-1"
RESULT = "vllm/torch_compile_cache/torch_aot_compile/abc/rank_0_0/model"


@pytest.fixture(autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def name_for(*, has_adapters=True, config=None, **flags):
    settings = load_settings(MODEL, flags=flags).settings
    model = open_model(settings)
    return key.cache_name(
        settings, replace(model, config=model.config | (config or {})), has_adapters=has_adapters
    )


def test_the_key_changes_with_what_is_compiled_and_with_nothing_else(monkeypatch):
    usual = name_for()
    assert usual == name_for(
        port="9", cache_dir="/elsewhere", api_key="k", served_model_name="m", max_cpu_loras="9"
    )
    os.environ.update(VLLM_HOST_IP="10.0.0.7", VLLM_SERVICE_PORT="80", VLLM_CACHE_ROOT="/other")
    assert name_for() == usual
    changes = {
        "max_loras": "2",
        "max_lora_rank": "8",
        "adapter_features": "dora",
        "gpu_memory_utilization": "0.5",
    }
    names = [usual, *(name_for(**{name: value}) for name, value in changes.items())]
    names += [name_for(has_adapters=False), name_for(config={"rope_theta": 5})]
    os.environ["VLLM_USE_DEEP_GEMM"] = "0"
    names.append(name_for())
    monkeypatch.setattr(key, "installed_version", lambda _: "9")
    names.append(name_for())
    monkeypatch.setattr(key, "on_cpu", lambda: False)
    for gpu in ("NVIDIA L4, 23034 MiB, 580.1", "NVIDIA L4, 23034 MiB, 590.2"):
        monkeypatch.setattr(key, "_GPU_QUERY", ("echo", gpu))
        names.append(name_for())
    assert len(set(names)) == len(names)


def filled(folder, content):
    for name in ("triton/kernel.so", RESULT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_racing_writers_leave_one_whole_cache(place, prefix, tmp_path):
    storage = open_storage(prefix if place == "s3" else str(tmp_path / "shared"))
    assert not archive.restore(storage, "c", tmp_path / "restored")
    contents = [os.urandom(300_000) for _ in range(6)]
    folders = [filled(tmp_path / str(number), content) for number, content in enumerate(contents)]
    for folder in folders:
        os.utime(folder / RESULT, (1e9, 1e9))
    together(lambda folder: archive.save(storage, "c", folder), folders)
    assert archive.restore(storage, "c", restored := tmp_path / "restored")
    assert (restored / RESULT).read_bytes() == (restored / "triton/kernel.so").read_bytes() in contents
    assert (restored / RESULT).stat().st_mtime == 1e9


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("c", lambda data: data[:-40]),
        ("c", lambda data: b""),
        ("c", lambda data: data[:4] + b"four" + data[8:]),
        ("renamed", bytes),
    ],
)
def test_a_damaged_or_renamed_cache_is_not_unpacked(name, damage, tmp_path):
    storage = open_storage(str(tmp_path / "shared"))
    archive.save(storage, "c", filled(tmp_path / "own", b"code"))
    storage.write(name, damage(storage.read("c", 2**20)))
    with pytest.raises(StorageError, match="checksum"):
        archive.restore(storage, name, tmp_path / "restored")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own", "shared"]


def started(location, tmp_path):
    settings = load_settings(MODEL, flags={"compile_cache": str(location)}).settings
    work = Path(tempfile.mkdtemp(dir=tmp_path))
    cache = replica.CompileCache(PreparerConfig(settings, open_model(settings), work, None))
    cache.finish_restoring()
    return cache, Path(os.environ["VLLM_CACHE_ROOT"]).parent


def finish(cache):
    cache.save_if_new()
    until(lambda: cache._transfer.poll() is not None)


def test_it_is_saved_again_only_after_damage_or_compiling(tmp_path, capfd):
    shared = tmp_path / "shared"
    for found, compiled, words in (
        (None, b"one", "no compile cache"),
        (b"one", b"two", "Restored"),
        (b"two", None, "Restored"),
        (None, b"three", "checksum"),
    ):
        if words == "checksum":
            next(shared.iterdir()).write_bytes(b"damaged")
        cache, root = started(shared, tmp_path)
        assert ((root / RESULT).read_bytes() if (root / RESULT).exists() else None) == found
        if compiled:
            filled(root, compiled)
        finish(cache)
        log = capfd.readouterr().err
        assert words in log and ("Saved" in log) == bool(compiled)


def test_triton_finds_its_kernels_in_another_replicas_folder(tmp_path):
    from triton.runtime.cache import FileCacheManager

    cache, first = started(tmp_path / "shared", tmp_path)
    triton = FileCacheManager("key")
    triton.put_group("kernel.json", {"kernel.cubin": triton.put(b"code", "kernel.cubin")})
    finish(cache)
    shutil.rmtree(first)
    _, second = started(tmp_path / "shared", tmp_path)
    assert FileCacheManager("key").get_group("kernel.json") == {
        "kernel.cubin": f"{second}/triton/key/kernel.cubin"
    }


def test_an_s3_that_refuses_or_stalls_only_costs_time(prefix, tmp_path, capfd, caplog, monkeypatch):
    cache, root = started(prefix, tmp_path)
    filled(root, os.urandom(9999))
    finish(cache)
    with FaultyS3() as s3:
        os.environ.update(s3.variables)
        s3.fault = lambda *_: (403, "AccessDenied")
        cache, root = started(prefix, tmp_path)
        finish(cache)
        log = capfd.readouterr().err
        assert "Could not restore" in log and "Could not save" in log and "Traceback" not in log

        monkeypatch.setattr(replica, "PATIENCE_SECONDS", 2)
        s3.fault = lambda method, _: "stall" if method == "GET" else None
        cache, root = started(prefix, tmp_path)
        assert "did not arrive" in caplog.text and list(root.iterdir()) == []


def test_a_location_that_cannot_be_one_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"option\.compile_cache: .*not supported"):
        started("https://example.com/cache", tmp_path)
