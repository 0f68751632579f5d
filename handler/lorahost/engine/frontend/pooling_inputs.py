"""Turns the texts and pairs of a call to embed or classify into token ids, as transformers would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.engine.interface import PoolingInput, PoolingOptions
from lorahost.errors import InvalidRequest, safe_repr

# A text is tokenised whole before it is cut, which holds a thread that all tenants share.
MAX_CHARACTERS = 1_000_000


class EncodedInput(NamedTuple):
    """One input, ready for the engine."""

    ids: list[int]
    # As in `SequencePooling`.
    skipped: int = 0
    second_type_from: int | None = None


class _Template(NamedTuple):
    """The special tokens that a tokenizer puts before, between and after texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many tokens after the first text are still of its type. None if the model is given no types.
    first_type_tail: int | None = None

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


@dataclass(frozen=True)
class InputEncoder:
    """A tokenizer with a pooler's rules for prompts, case and length.

    It cuts the ids itself, as a tokenizer's own truncation is a setting that all its callers share.
    """

    tokenizer: PreTrainedTokenizerBase
    pooler: PoolerConfig
    # The most tokens that this server takes.
    max_tokens: int
    has_token_types: bool
    # RoBERTa's padding token, which transformers leaves out as it counts positions, and vLLM does not.
    refused_id: int | None = None

    def encode(
        self, inputs: Sequence[PoolingInput], options: PoolingOptions, first: int, ids: dict[str, list[int]]
    ) -> list[EncodedInput]:
        """Blocks. Refusals number the inputs from `first`.

        `ids` carries the texts' tokens from one part of a call to the next, as a query is in every pair.
        """
        prompt = self._prompt(options.prompt_name)
        texts = [[] if isinstance(one, list) else _with_prompt(prompt, one) for one in inputs]
        distinct = {text for own in texts for text in own}
        for text in ids.keys() - distinct:
            del ids[text]
        new = list(distinct - ids.keys())
        ids |= zip(new, self._ids(new), strict=True)
        skipped = 0 if self.pooler.include_prompt or not prompt else self._prompt_length(prompt, options)
        encoded = []
        for number, (given, own) in enumerate(zip(inputs, texts, strict=True), first):
            parts = [given] if isinstance(given, list) else [ids[text] for text in own]
            template = self._template(len(own), options)
            one = self._join(self._cut(parts, template.size, options, number), template)
            if len(one.ids) <= (skipped if own else 0):
                raise InvalidRequest(f"Input {number} has no tokens to pool. Send some text.")
            if self.refused_id is not None and self.refused_id in one.ids:
                token = safe_repr(str(self.tokenizer.convert_ids_to_tokens(self.refused_id)))
                raise InvalidRequest(
                    f"Input {number} holds the padding token {token}, with which this model's answer "
                    "would be wrong. Remove it."
                )
            encoded.append(one._replace(skipped=skipped) if own and skipped else one)
        return encoded

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooler.prompts
        if name is not None and name not in prompts:
            known = f"Use one of {safe_repr(', '.join(prompts))}" if prompts else "Remove `prompt_name`"
            raise InvalidRequest(f"This model has no prompt named {safe_repr(name)}. {known}.")
        name = self.pooler.default_prompt if name is None else name
        return "" if name is None else prompts[name]

    def _prompt_length(self, prompt: str, options: PoolingOptions) -> int:
        """As sentence-transformers counts it: the prompt alone, less one special token at its end."""
        template = self._template(1, options)
        ids = template.before + self._ids([prompt])[0] + template.after
        return len(ids) - (bool(ids) and ids[-1] in self.tokenizer.all_special_ids)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        if self.pooler.lower_case:
            texts = [self._lowered(text) for text in texts]
        encoded = self.tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return list(encoded["input_ids"])

    def _lowered(self, text: str) -> str:
        """As the tokenizers library lowers text: a character at a time, and leaving special tokens alone."""
        pieces = self._special_tokens.split(text)
        pieces[::2] = [
            piece.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\u03c3").lower() for piece in pieces[::2]
        ]
        return "".join(pieces)

    def _cut(
        self, parts: list[list[int]], special: int, options: PoolingOptions, number: int
    ) -> list[list[int]]:
        limit = min(filter(None, (self.max_tokens, self.pooler.max_tokens, options.max_tokens)))
        room, lengths = limit - special, [len(part) for part in parts]
        if sum(lengths) <= room:
            return parts
        if not options.truncate or room < len(parts):
            fix = "Allow more" if options.truncate else "Shorten it, or ask for truncation"
            raise InvalidRequest(
                f"Input {number} has {sum(lengths) + special} tokens, and the limit is {limit}. {fix}."
            )
        kept = [room] if len(parts) == 1 else _longest_first(lengths[0], lengths[1], room)
        return [
            part[:count] if options.truncation_side == "right" else part[len(part) - count :]
            for part, count in zip(parts, kept, strict=True)
        ]

    def _join(self, parts: list[list[int]], template: _Template) -> EncodedInput:
        start = template.before + parts[0]
        ids = start + template.between + (parts[1] if len(parts) > 1 else []) + template.after
        # A decoder's tokens do not see later ones, so this gives the last token that is no padding.
        while len(ids) > 1 and ids[-1] == self.pooler.pad_token_id:
            ids.pop()
        tail = template.first_type_tail
        return EncodedInput(ids, second_type_from=None if tail is None else len(start) + tail)

    def _template(self, texts: int, options: PoolingOptions) -> _Template:
        template = self._templates[texts] if texts else _Template([], [], [])
        if options.add_special_tokens:
            return template
        return _Template([], [], [], None if template.first_type_tail is None else 0)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, self.tokenizer.all_special_tokens)) or '(?!)'})")

    @cached_property
    def _templates(self) -> dict[int, _Template]:
        """By the number of texts, as the tokenizer treats a sample."""
        return {count: self._template_of(["a"] * count) for count in (1, 2)}

    def _template_of(self, sample: list[str]) -> _Template:
        whole = self.tokenizer(*sample, return_special_tokens_mask=True)
        ids, is_special, length = whole["input_ids"], whole["special_tokens_mask"], len(self._ids(["a"])[0])
        start = len(list(takewhile(bool, is_special)))
        end = start + length
        if len(sample) == 1:
            return _Template(ids[:start], [], ids[end:])
        second = end + len(list(takewhile(bool, is_special[end:])))
        types = whole.get("token_type_ids", []) if self.has_token_types else []
        tail = types.index(1) - end if 1 in types else None
        return _Template(ids[:start], ids[end:second], ids[second + length :], tail)


def check_lengths(inputs: Sequence[PoolingInput]) -> list[int]:
    """The characters or ids in each input. Refuses one that is over the limit."""
    sizes = [sum(map(len, one)) if isinstance(one, tuple) else len(one) for one in inputs]
    if (largest := max(sizes, default=0)) > MAX_CHARACTERS:
        raise InvalidRequest(
            f"Input {sizes.index(largest)} is {largest:,} long, and the limit is {MAX_CHARACTERS:,} "
            "characters or ids, also with truncation. Shorten it."
        )
    return sizes


def _with_prompt(prompt: str, given: str | tuple[str, str]) -> list[str]:
    return [prompt + given] if isinstance(given, str) else [prompt + given[0], given[1]]


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """How many tokens each text of a pair keeps. An odd one goes to the longer, or else to the second."""
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]
