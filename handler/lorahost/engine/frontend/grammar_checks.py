"""Takes vLLM's own checks of a grammar off the event loop. A grammar process makes them instead."""

import json

from vllm.sampling_params import StructuredOutputsParams, check_json_nesting
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from lorahost.engine import patch_table
from lorahost.errors import InvalidRequest

_LONGEST_LARK_BESIDE_TOOLS = 20_000


def skip_grammar_checks(inputs: InputProcessor) -> None:
    patch_table.INPUT_GRAMMAR_CHECK.apply_to(inputs, None)
    patch_table.STRUCTURAL_TAG_CHECK.apply(lambda payload, parameter: None)
    patch_table.GRAMMAR_BESIDE_TOOLS_CHECK.apply(_can_join_tools)


def _can_join_tools(grammar: StructuredOutputsParams) -> bool:
    """Whether xgrammar can take this as an alternative to a tool call, judged without parsing it."""
    text = grammar.grammar or ""
    # vLLM goes on to convert it to EBNF, on the event loop.
    if len(text) > _LONGEST_LARK_BESIDE_TOOLS and grammar_is_likely_lark(text):
        raise InvalidRequest(
            f"Beside tools, a Lark grammar may have {_LONGEST_LARK_BESIDE_TOOLS:,} characters. Use EBNF."
        )
    check_json_nesting(grammar.json)
    try:
        schema = json.loads(grammar.json) if isinstance(grammar.json, str) else grammar.json
    except ValueError:
        return False
    return not has_xgrammar_unsupported_json_features(schema or {})
