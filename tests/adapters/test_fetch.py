import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from lorahost.adapters.sources import fetch
from lorahost.adapters.sources.discovery import find_at, find_in_store
from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.errors import AdapterRefused, MissingFile, StorageError
from lorahost.storage import hub, open_storage, s3
from lorahost.storage.interfaces import FileEntry
from tests.support.stand_ins import Hub

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapter_at(folder, weights=b"weights"):
    return {f"{folder}{CONFIG}": b"{}", f"{folder}{WEIGHTS}": weights}


def as_folder(files, root, prefix):
    store = open_storage(str(root / "source"))
    for name, content in files.items():
        store.write(name, content)
    return store.location


def as_prefix(files, root, prefix):
    for name, content in files.items():
        open_storage(prefix).write(name, content)
    return prefix


def as_tar(files, root, prefix=None):
    with tarfile.open(root / "source.tar.gz", "w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return str(root / "source.tar.gz")


def as_zip(files, root, prefix=None):
    with zipfile.ZipFile(root / "source.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(root / "source.zip")


def as_tar_on_s3(files, root, prefix):
    as_tar(files, root)
    open_storage(prefix).upload("model.tar.gz", root / "source.tar.gz")
    return f"{prefix}/model.tar.gz"


@pytest.fixture(params=[as_folder, as_prefix, as_tar, as_zip, as_tar_on_s3])
def publish(request, tmp_path, prefix):
    return lambda files: request.param(files, tmp_path, prefix)


@pytest.fixture
def fetched(tmp_path):
    def run(src, max_size=2**20, label=None):
        (tmp_path / "scratch").mkdir(exist_ok=True)
        folder = fetch_adapter(src, tmp_path / "scratch", max_size=max_size, label=label)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}

    return run


@pytest.mark.parametrize("top", ["", "out/", "run/out/"])
def test_only_the_outermost_adapter_is_copied(top, publish, fetched):
    wanted = {"tokenizer.json": b"tokens", "model.py": b"code"}
    unwanted = ["optimizer.pt", "adapter_model.bin", f"._{WEIGHTS}", ".DS_Store", "README.md"]
    files = adapter_at(top) | adapter_at(f"{top}checkpoint-1/", b"older") | adapter_at("__MACOSX/")
    files |= {top + name: content for name, content in (wanted | dict.fromkeys(unwanted, b"x")).items()}
    assert fetched(publish(files)) == adapter_at("") | wanted


POOLING = {
    "modules.json": b"[]",
    "labels.txt": b"a",
    "1_Pooling/config.json": b"{}",
    "2_Dense/model.safetensors": b"w",
}


@pytest.mark.parametrize("top", ["", "a/b/c/"])
def test_pooling_files_come_with_their_folders(top, publish, fetched):
    unwanted = dict.fromkeys(["2_Dense/optimizer.pt", "eval/config.json", "model.safetensors"], b"x")
    files = adapter_at(top) | {top + name: content for name, content in (POOLING | unwanted).items()}
    assert fetched(publish(files)) == adapter_at("") | POOLING


def test_pooling_files_count_towards_the_limit_unless_the_adapter_generates(tmp_path, fetched):
    files = adapter_at("") | POOLING | {"2_Dense/model.safetensors": bytes(2000)}
    causal = {CONFIG: b'{"task_type": "CAUSAL_LM"}'}
    for publish in (as_folder, as_tar):
        with pytest.raises((AdapterRefused, StorageError), match="max_adapter_size"):
            fetched(publish(files, tmp_path, None), max_size=1500)
        assert fetched(publish(files | causal, tmp_path, None), max_size=1500) == adapter_at("") | causal


def test_a_change_to_any_pooling_file_changes_the_listing(prefix):
    store = open_storage(prefix)
    store.write_many({f"one/{name}": content for name, content in (adapter_at("") | POOLING).items()})
    listings = {(find_in_store(prefix, "one"), find_at(f"{prefix}/one"))}
    for name in (*POOLING, "README.md"):
        store.write(f"one/{name}", b"changed")
        listings.add((find_in_store(prefix, "one"), find_at(f"{prefix}/one")))
    assert [len(set(one)) for one in zip(*listings, strict=True)] == [1 + len(POOLING)] * 2


def test_litter_is_no_second_candidate(publish, fetched):
    files = adapter_at("out/") | adapter_at("__MACOSX/out/", b"x") | adapter_at(".ipynb_checkpoints/", b"x")
    assert fetched(publish(files)) == adapter_at("")


def test_several_candidates_are_listed(publish, fetched):
    with pytest.raises(AdapterRefused, match="2 adapters: 'run/a', 'run/b'"):
        fetched(publish(adapter_at("run/a/") | adapter_at("run/b/")))


def test_a_checkpoint_never_stands_in_for_missing_final_weights(publish, fetched):
    with pytest.raises(AdapterRefused, match=f"no {WEIGHTS}"):
        fetched(publish({CONFIG: b"{}"} | adapter_at("checkpoint-1/")))


def test_size_limit_names_its_option(publish, fetched):
    with pytest.raises((AdapterRefused, StorageError), match=r"option\.max_adapter_size=5000"):
        fetched(publish(adapter_at("", bytes(5000))), max_size=5000)


def test_optimiser_state_is_not_downloaded(tmp_path, prefix, fetched, monkeypatch):
    src = as_prefix(adapter_at("") | {"optimizer.pt": bytes(9000)} | adapter_at("old/"), tmp_path, prefix)
    requested, download = [], s3.S3Storage.download

    def record(storage, entry, target):
        requested.append(entry.name)
        download(storage, entry, target)

    monkeypatch.setattr(s3.S3Storage, "download", record)
    fetched(src, max_size=1000)
    assert requested == [CONFIG, WEIGHTS]


@pytest.mark.parametrize("pack", [as_tar, as_zip])
def test_archive_cannot_write_outside_its_folder(pack, tmp_path, fetched):
    with pytest.raises(StorageError, match="outside its folder"):
        fetched(pack(adapter_at("../../../"), tmp_path))
    assert not list(tmp_path.rglob(WEIGHTS))


@pytest.mark.parametrize("link", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_in_archives_are_not_followed(link, tmp_path, fetched):
    (tmp_path / "private").write_text("private")
    with tarfile.open(tmp_path / "source.tar", "w") as archive:
        info = tarfile.TarInfo(WEIGHTS)
        info.type, info.linkname = link, str(tmp_path / "private")
        archive.addfile(info)
    with pytest.raises(StorageError, match="link in place of a file"):
        fetched(str(tmp_path / "source.tar"))


def test_archive_with_too_many_entries_is_refused(tmp_path, fetched):
    with pytest.raises(StorageError, match="10,000 entries"):
        fetched(as_zip(dict.fromkeys(map(str, range(10_001)), b""), tmp_path))


def test_skipped_files_cannot_make_unpacking_endless(tmp_path, fetched):
    with pytest.raises(StorageError, match="unpacks to more than"):
        fetched(as_tar({"optimizer.pt": bytes(2**23)} | adapter_at(""), tmp_path))


def test_cut_archive_is_refused(tmp_path, fetched):
    as_tar(adapter_at("", bytes(range(256)) * 99), tmp_path)
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "source.tar.gz").read_bytes()[:200])
    with pytest.raises(StorageError, match="cut off"):
        fetched(str(tmp_path / "cut.tgz"))


def test_listing_is_bounded(tmp_path, fetched, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_ENTRIES", 5)
    with pytest.raises(StorageError, match="more than 5 files"):
        fetched(as_folder({f"data/{n}": b"" for n in range(6)}, tmp_path, None))


def test_oversized_config_is_refused(tmp_path, fetched):
    with pytest.raises(AdapterRefused, match=f"{CONFIG} .* such a file may have"):
        fetched(as_folder(adapter_at("") | {CONFIG: bytes(2**24 + 1)}, tmp_path, None), max_size=2**30)


@pytest.mark.parametrize("name", ["absent", "absent.tar.gz"])
def test_label_stands_in_for_a_missing_source(name, tmp_path, prefix, fetched):
    for src in (f"{tmp_path}/{name}", f"{prefix}/{name}"):
        with pytest.raises((MissingFile, AdapterRefused), match="tenant-7") as error:
            fetched(src, label="tenant-7")
        assert "absent" not in str(error.value)


def test_hub_files_are_measured_after_download(tmp_path, fetched, monkeypatch):
    as_folder(adapter_at("", bytes(2000)), tmp_path, None)
    monkeypatch.setattr(
        hub.HubRepository, "_listing", [FileEntry(name, 0, "c0ffee") for name in adapter_at("")]
    )
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda _, name, revision: f"{tmp_path}/source/{name}")
    assert fetched("org/name@main")[WEIGHTS] == bytes(2000)
    with pytest.raises(AdapterRefused, match="org/name@main has 2,002 bytes"):
        fetched("org/name@main", max_size=1000)


def test_pooling_files_come_from_the_hub_too(tmp_path, fetched, monkeypatch):
    files = adapter_at("") | POOLING | {"onnx/config.json": b"x"}
    as_folder(files, tmp_path, None)
    monkeypatch.setattr(hub.HubRepository, "_listing", [FileEntry(name, 0, "c0ffee") for name in files])
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda _, name, revision: f"{tmp_path}/source/{name}")
    assert fetched("org/name") == adapter_at("") | POOLING


def test_prepared_form_is_the_same_from_any_source(plain, prepare, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", plain.parent, plain.name)
    assert prepare(archive).prepared.digest == prepare(plain).prepared.digest


def test_importing_needs_no_torch():
    code = "import sys, lorahost.preparer.prepare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_zip_entry_without_a_name_is_skipped(prepare, plain, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "packed", "zip", plain))
    with zipfile.ZipFile(archive, "a") as zipped:
        zipped.writestr("nameless", b"")
    archive.write_bytes(archive.read_bytes().replace(b"nameless", bytes(8)))
    assert prepare(archive).prepared.digest == prepare(plain).prepared.digest


def test_an_adapter_from_the_hub_leaves_nothing_in_the_hubs_cache(tmp_path):
    as_folder(adapter_at(""), tmp_path, None)
    code = (
        "import sys, pathlib; from lorahost.adapters.sources.fetch import fetch_adapter as f; "
        "print(f('org/a', pathlib.Path(sys.argv[1]), max_size=99, fill_hub_cache=len(sys.argv) > 2))"
    )
    with Hub({"org/a": tmp_path / "source"}) as server:
        variables = os.environ | server.variables(tmp_path / "cache") | {"HF_TOKEN": Hub.TOKEN}
        for at_start_up in ([], ["yes"]):
            folder = subprocess.check_output(
                [sys.executable, "-c", code, tmp_path, *at_start_up], env=variables, text=True
            )
            assert sorted(os.listdir(folder.strip())) == [CONFIG, WEIGHTS]
            assert Path(folder.strip(), WEIGHTS).read_bytes() == b"weights"
            assert bool(list(tmp_path.glob(f"cache/**/{WEIGHTS}"))) == bool(at_start_up)
