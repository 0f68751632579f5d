"""Loads an adapter's tokenizer beside the base's, and saves it if it reads or ends text differently."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from lorahost.adapters.sources.file_names import ENCODER_VOCABULARY, TOKENIZER, VOCABULARY
from lorahost.adapters.text_files import read_json, read_text
from lorahost.errors import AdapterRefused, safe_repr

_CONFIG = "tokenizer_config.json"
_Files = dict[str, bytes]
_BAD_FILE = (
    ValueError, TypeError, LookupError, AttributeError, ImportError, OSError, RuntimeError, ArithmeticError,
    AssertionError, StopIteration,
)  # fmt: skip


class _Profile(NamedTuple):
    """The traits by which two tokenizers are compared."""

    vocabulary: dict[str, int]
    added: set[str]
    stop_token: str | None
    # Where it embeds or classifies: how text is normalised, split and framed by special tokens.
    pipeline: str = ""


def changed_vocabulary(
    folder: Path, base_folder: Path, work: Path, vocab_size: int, *, pools: bool
) -> _Files:
    names, profile_of = (TOKENIZER | ENCODER_VOCABULARY, _pooling_profile) if pools else (TOKENIZER, _profile)
    own, original = _read(folder, names), _read(base_folder, names)
    if all(original.get(name) == content for name, content in own.items()):
        return {}
    if own.keys() & (VOCABULARY | ENCODER_VOCABULARY):
        # The base's tokenizer.json would hide a vocabulary in any other form.
        own = {name: content for name, content in original.items() if name == _CONFIG} | own
    else:
        own = original | own
    model_config = {"config.json": (base_folder / "config.json").read_bytes()}
    tokenizer = _load(own | model_config, work / "own", "Its tokenizer")
    profile = profile_of(tokenizer)
    base_profile = profile_of(_load(original | model_config, work / "base", "The base's tokenizer"))
    if _is_equivalent(profile, base_profile, tokenizer.pad_token, vocab_size):
        return {}
    for token, number in profile.vocabulary.items():
        if number >= vocab_size and base_profile.vocabulary.get(token) != number:
            raise AdapterRefused(
                f"Its tokenizer gives {safe_repr(token)} the id {number}, but the embedding has {vocab_size} "
                "rows. Call resize_token_embeddings before training, and save with "
                "save_embedding_layers=True."
            )
    files = _save(tokenizer, work / "saved")
    if profile_of(_load(original | model_config | files, work / "laid", "Its tokenizer")) != profile:
        raise AdapterRefused(
            "Its tokenizer changes when it is saved and loaded again. Save it with a current transformers, "
            "as tokenizer.json."
        )
    return files


def _read(folder: Path, names: frozenset[str] = TOKENIZER) -> _Files:
    """The tokenizer's files in UTF-8, without the keys that make transformers run code or open a file."""
    files = {}
    for name in sorted(names):
        path = folder / name
        if not path.exists():
            continue
        if name in (_CONFIG, "special_tokens_map.json"):
            files[name] = _json({key: value for key, value in read_json(path).items() if _is_setting(key)})
        elif name.endswith(".model"):
            files[name] = path.read_bytes()
        else:
            files[name] = read_text(path).replace("\r\n", "\n").encode()
    return files


def _is_setting(key: str) -> bool:
    others = ("auto_map", "chat_template", "init_inputs", "vocab", "merges", "sp_model_kwargs", "is_local")
    return key not in others and not key.endswith(("_file", "_files", "_path", "_dir", "_files_only"))


def _load(files: _Files, folder: Path, subject: str) -> Any:
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with _tokenizer_errors(subject, folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        tokenizer.decode(tokenizer.encode("A test."))
    return tokenizer


@contextmanager
def _tokenizer_errors(subject: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The tokenizers library reports a bad file as a bare Exception or as a Rust panic. Neither can be
        # caught by its class.
        if not isinstance(error, _BAD_FILE) and type(error).__name__ not in ("Exception", "PanicException"):
            raise
        reason = str(error).replace(str(folder), "").strip().partition("\n")[0] or type(error).__name__
        raise AdapterRefused(
            f"{subject} does not load: {safe_repr(reason)}. Code that comes with a tokenizer is never run. "
            "Save it again, or remove the adapter's tokenizer files if training did not change it."
        ) from None


def _profile(tokenizer: Any) -> _Profile:
    return _Profile(tokenizer.get_vocab(), set(tokenizer.get_added_vocab()), tokenizer.eos_token)


def _pooling_profile(tokenizer: Any) -> _Profile:
    """No stop token matters here. The tokens around an input do, as they are pooled with it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stages = json.loads(backend.to_str()) if backend else {}
    framed = [dict(tokenizer(*texts, return_attention_mask=False)) for texts in (["A b"], ["A b", "c"])]
    pipeline = [framed, *(stages.get(name) for name in ("normalizer", "pre_tokenizer", "model"))]
    return _profile(tokenizer)._replace(stop_token=None, pipeline=json.dumps(pipeline, sort_keys=True))


def _is_equivalent(own: _Profile, original: _Profile, pad: str | None, vocab_size: int) -> bool:
    """Whether two tokenizers differ only by a pad token with no row of its own, which serving never meets."""
    vocabulary = own.vocabulary
    if pad is not None and pad not in original.vocabulary and vocabulary.get(pad, 0) >= vocab_size:
        vocabulary = {token: number for token, number in vocabulary.items() if token != pad}
    return (
        vocabulary == original.vocabulary
        and own.added - {pad} == original.added - {pad}
        and (own.stop_token, own.pipeline) == (original.stop_token, original.pipeline)
    )


def _save(tokenizer: Any, folder: Path) -> _Files:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Training leaves these switched on in tokenizer.json.
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    with _tokenizer_errors("Its tokenizer", folder):
        tokenizer.save_pretrained(folder)
    # Written even where transformers does without them, as the base's would show through otherwise.
    legacy = {
        "special_tokens_map.json": _json(tokenizer.special_tokens_map),
        "added_tokens.json": _json(tokenizer.get_added_vocab()),
    }
    return legacy | _read(folder)


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
