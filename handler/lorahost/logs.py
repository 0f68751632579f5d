"""One line an event, as text or JSON. Users' text cannot start a line of its own."""

import json
import logging
import sys
import warnings
from datetime import UTC, datetime

from lorahost.errors import LorahostError
from lorahost.settings.environment import variable

# vLLM's warnings that do not apply to the way that lorahost runs it. They are dropped.
_NOT_APPLICABLE = (
    "is not found in LD_PRELOAD", "different tokenizers for different LoRAs", "triton-cpu is",
    "doesn't include CPU backend", "The global random seed", "Enforce eager set", "Inductor compilation was",
    "Reset SSM cache type", "Model Runner V2 requires Triton", "Attempted to load weight",
)  # fmt: skip
_MAY_QUOTE_A_PROMPT = ("Dumping ", "Chat template rejected")
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


class _Formatter(logging.Formatter):
    """A formatter that writes a record and its `fields` as one line, of text or of JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info and isinstance(record.exc_info[1], LorahostError):
            fields["reason"] = str(record.exc_info[1])
        elif record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            event = {"time": time, "level": record.levelname, "logger": record.name}
            return json.dumps(event | {"message": record.getMessage()} | fields)
        # json takes long to set itself up for a number, and each request's line has several.
        pairs = "".join(
            f" {name}={value if type(value) is int else json.dumps(value)}" for name, value in fields.items()
        )
        return f"{time} {record.levelname} {record.getMessage().translate(_ESCAPES)}{pairs}"


def _worth_showing(record: logging.LogRecord) -> bool:
    if not record.name.startswith("vllm"):
        return True
    # vLLM's OpenAI layer logs what fails a stream, which we report ourselves and may quote a prompt.
    if record.name.startswith("vllm.entrypoints") and record.exc_info:
        return not isinstance(record.exc_info[1], LorahostError)
    return not any(words in str(record.msg) for words in _NOT_APPLICABLE + _MAY_QUOTE_A_PROMPT)


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    handler.addFilter(_worth_showing)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Our lines show no file, thread or process. These are the logging manual's switches for finding them.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    warnings.filterwarnings("ignore", category=FutureWarning)
    logging.getLogger("lorahost").setLevel(logging.INFO)
    logging.getLogger("vllm").setLevel((variable("VLLM_LOGGING_LEVEL") or "WARNING").upper())
