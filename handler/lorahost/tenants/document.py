"""YAML or JSON as dicts, lists and the text that was typed, with no name given twice.

Scalars stay text, or YAML would make 7 of a tenant named `007`. Only a mapping's null values become None.
"""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from lorahost.errors import safe_repr
from lorahost.text import decode

MAX_BYTES = 64 * 2**20
_MAX_DEPTH = 16
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = 'Put a value that starts with * or ! in quotes, as in "*".'


def parse_document(data: bytes) -> Any:
    """None for an empty file. Raises ValueError with a reason that quotes no value, as it may be a key."""
    try:
        # Text copied from a web page has no-break spaces, which no name or value may hold.
        text = decode(data).replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeDecodeError:
        raise ValueError("it is not Unicode text. Save it as UTF-8.") from None
    json_fault = None
    # JSON has its own parser, as YAML's refuses some of its tabs and escapes. YAML may start with { too.
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=_json_object, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            json_fault = f"it is not valid JSON ({error}). Correct the syntax."
    try:
        return _YamlReader(text).document()
    except yaml.MarkedYAMLError as error:
        hint = _QUOTE_IT if "alias" in str(error.context) else "Check its quotes, and use no tabs."
        line = error.problem_mark.line + 1
        raise ValueError(json_fault or f"line {line} is not valid YAML ({error.problem}). {hint}") from None
    except yaml.YAMLError:
        raise ValueError("it holds a control character. Save it as plain UTF-8 text.") from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name.strip() in mapping:
            raise ValueError(_given_twice(name))
        mapping[name.strip()] = json.dumps(value) if isinstance(value, bool) else value
    return mapping


def _given_twice(name: str) -> str:
    return f"{safe_repr(name, 40)} is given twice. Remove or rename one."


class _YamlReader:
    """Builds values from libyaml's events. PyYAML's own tree of nodes takes far more memory."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        # The characters so far, with aliases written out; and for each anchor, its value and its characters.
        self._size = 0
        self._anchors: dict[str, tuple[Any, int]] = {}

    def document(self) -> Any:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not _is_null(event):
                if document is not None:
                    raise _fault(event, "a second document begins. Remove the --- before it.")
                document = self._value(event, 0)
        return document

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > _MAX_DEPTH:
            raise _fault(event, "it is nested too deeply. A tenant's fields hold only values and lists.")
        if event.tag and not event.tag.startswith("tag:yaml.org,"):
            raise _fault(event, f"tags are not supported. {_QUOTE_IT}")
        size_before = self._size
        self._size += 1
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            self._size += len(value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _fault(event, f"an alias has no complete anchor above it. {_QUOTE_IT}")
        value, size = self._anchors[event.anchor]
        self._size += size
        if self._size > MAX_BYTES:
            raise _fault(event, f"aliases expand the file past {MAX_BYTES // 2**20} MiB. Use fewer.")
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until_end():
            name, value_event = self._value(event, depth), next(self._events)
            value = self._value(value_event, depth)
            if not isinstance(name, str):
                raise _fault(event, "a list or mapping stands where a name belongs. Put the name in quotes.")
            if name == "<<":
                sources = value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in sources):
                    raise _fault(event, "<< merges only mappings. Write it as `<<: *anchor`.")
                # An earlier source wins over a later one.
                merged = {key: item for source in reversed(sources) for key, item in source.items()} | merged
            elif name.strip() in own:
                raise _fault(event, _given_twice(name))
            else:
                own[name.strip()] = None if _is_null(value_event) else value
        return merged | own

    def _until_end(self) -> Iterator[Any]:
        """The first event of each item of the open list or mapping."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _is_null(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and event.implicit[0] and event.value in _NULLS


def _fault(event: Any, reason: str) -> ValueError:
    return ValueError(f"at line {event.start_mark.line + 1}, {reason}")
