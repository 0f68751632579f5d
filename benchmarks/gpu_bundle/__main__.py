"""Writes .gpu/ in the repository's root:  .venv/bin/python -m benchmarks.gpu_bundle

On a machine with an H100 and Python 3.12, `source .gpu/activate` then makes lorahost and vLLM runnable.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from configparser import ConfigParser
from fnmatch import fnmatch
from pathlib import Path
from zipfile import ZipFile

from benchmarks.gpu_bundle.fatbin import prune
from benchmarks.gpu_bundle.packages import pins
from lorahost import __version__
from tests.support.requirements import ROOT

BUNDLE = ROOT / ".gpu"
MAX_MIB = 60
PYTHON = "3.12"
COMPUTE_CAPABILITY = 90
# vLLM's own kernels: norms, activations, Marlin, and the routing for experts.
KERNEL_LIBRARIES = ("vllm/_C_stable_libtorch.abi3.so", "vllm/_moe_C_stable_libtorch.abi3.so")
# Files to take from the wheels: the first pattern that matches decides, and any other file is taken.
FILE_RULES = {
    **dict.fromkeys(KERNEL_LIBRARIES, True),
    **dict.fromkeys(("vllm/*.py", "vllm/*.json", "vllm/*.jinja"), True),
    "vllm/*": False,
    "botocore/data/s3/*": True,
    "botocore/data/sts/*": True,
    "botocore/data/*/*": False,
}


def download(folder: Path) -> list[Path]:
    # pip does not infer the older glibc versions from a newer one.
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(31, 16, -1)]
    target = [f"--python-version={PYTHON}", *platforms, "--platform=manylinux2014_x86_64"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, *target, f"--dest={folder}", *pins()]).returncode:
        sys.exit("pip could not download the bundle's wheels.")
    return sorted(folder.glob("*.whl"))


def is_taken(name: str) -> bool:
    return next((taken for pattern, taken in FILE_RULES.items() if fnmatch(name, pattern)), True)


def slim_vllm(site: Path) -> None:
    for library in (site / name for name in KERNEL_LIBRARIES):
        library.write_bytes(prune(library.read_bytes(), COMPUTE_CAPABILITY))
    # An empty stand-in for FlashAttention, which vLLM must import and Triton attention never calls.
    (site / "vllm/vllm_flash_attn/_vllm_fa2_C.py").touch()


def register_lorahost(site: Path) -> None:
    """Writes lorahost's metadata, where vLLM's workers find its plugin. The code stays in the checkout."""
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    folder = site / f"lorahost-{__version__}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: lorahost\nVersion: {__version__}\n")
    groups = config["options.entry_points"].items()
    (folder / "entry_points.txt").write_text("".join(f"[{group}]{points}\n" for group, points in groups))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="lorahost-gpu-bundle-") as temporary:
        site, archive = Path(temporary, "site"), Path(temporary, "site.tar.xz")
        for wheel in download(Path(temporary, "wheels")):
            with ZipFile(wheel) as files:
                files.extractall(site, [name for name in files.namelist() if is_taken(name)])
        slim_vllm(site)
        register_lorahost(site)
        with tarfile.open(archive, "w:xz", preset=2) as packed:
            packed.add(site, ".")
        size = archive.stat().st_size / 2**20
        if size >= MAX_MIB:
            sys.exit(f"The bundle takes {size:.1f} MiB, and must stay under {MAX_MIB}. Leave a package out.")
        BUNDLE.mkdir(exist_ok=True)
        shutil.move(archive, BUNDLE / archive.name)
    shutil.copy(Path(__file__).with_name("activate"), BUNDLE)
    print(f"Wrote {BUNDLE} ({size:.1f} MiB). On the GPU machine: source .gpu/activate")


if __name__ == "__main__":
    main()
