"""What setup.cfg declares."""

from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def declared(extra):
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    text = config["options"]["install_requires"] + config["options.extras_require"][extra]
    return [Requirement(line) for line in text.splitlines() if line]
