"""The flags of TGI's launcher, so that its Kubernetes manifests work with only the image changed."""

import difflib
from collections.abc import Sequence

from lorahost.errors import SettingsError, safe_repr
from lorahost.settings.environment import TGI_VARIABLES, SettingValue

_KEYS = {
    **{
        "--" + name.lower().replace("_", "-"): key
        for name, key in TGI_VARIABLES.items()
        if not name.startswith("HF_")
    },
    "--hostname": "host",
    "--api-key": "api_key",
    "--max-client-batch-size": "max_choices",
    "--payload-limit": "max_request_size",
}
_SWITCHES = {"--trust-remote-code": ("trust_remote_code", "true"), "--json-output": ("log_format", "json")}
# They tune parts of TGI that vLLM replaces.
_IGNORED = {
    "--sharded",
    "--validation-workers",
    "--waiting-served-ratio",
    "--max-batch-total-tokens",
    "--max-waiting-tokens",
    "--max-top-n-tokens",
    "--cuda-graphs",
    "--disable-custom-kernels",
    "--shard-uds-path",
    "--master-addr",
    "--master-port",
    "--usage-stats",
    "--prometheus-port",
    "--env",
}


def read_tgi_flags(arguments: Sequence[str]) -> tuple[dict[str, SettingValue], list[str]]:
    """Returns the settings given, and the flags that mean nothing here."""
    given: dict[str, SettingValue] = {}
    ignored = []
    remaining = list(arguments)
    while remaining:
        flag, equals, value = remaining.pop(0).partition("=")
        if not equals and flag not in _SWITCHES and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        if flag in _SWITCHES:
            key, default = _SWITCHES[flag]
            given[key] = SettingValue(value or default, flag)
        elif flag in _IGNORED:
            ignored.append(flag)
        elif flag not in _KEYS:
            nearest = difflib.get_close_matches(flag, [*_KEYS, *_SWITCHES, "--host", "--port"], n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "docs/migrate-from-tgi.md lists the flags."
            raise SettingsError(f"Unknown flag {safe_repr(flag)}. {hint}")
        elif not value:
            raise SettingsError(f"{flag} needs a value.")
        elif _KEYS[flag] in given and given[_KEYS[flag]].origin != flag:
            raise SettingsError(f"{flag} and {given[_KEYS[flag]].origin} are one setting: give only one.")
        else:
            given[_KEYS[flag]] = SettingValue(value, flag)
    return given, ignored
