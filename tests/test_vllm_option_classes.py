"""The table of vLLM's options, held to vLLM's list, to the tests that run them and to the docs."""

import ast
import json
import re
from pathlib import Path

import pytest

from lorahost.errors import SettingsError
from lorahost.settings import load_settings
from lorahost.settings.vllm_option_classes import (
    HARMLESS,
    REFUSED,
    TESTED_WITH_ADAPTERS,
    refuse_harmful_options,
)
from lorahost.settings.vllm_options import option_kinds

ROOT = Path(__file__).parent.parent
# The tests that compare a server's answers with PEFT's under the options that they set.
COMPARED_WITH_PEFT = [
    *(ROOT / f"tests/server/test_{name}.py" for name in ("vllm_options", "adapter_parity", "speculation")),
    *(ROOT / f"tests/gpu_path/{name}.py" for name in ("checks", "trial")),
    *(ROOT / f"tests/fleet/test_{name}.py" for name in ("nodes", "data_parallel")),
]


def connector(name, key="kv_connector"):
    return json.dumps({key: name, "kv_role": "kv_both"})


def inside_another(name):
    inner = {"connectors": [{"kv_connector": "OffloadingConnector"}, {"kv_connector": name}]}
    return json.dumps({"kv_connector": "MultiConnector", "kv_connector_extra_config": inner})


# Settings whose first option is refused, then changes to them of which each alone makes them acceptable.
ONLY_WITH_ADAPTERS = [
    ({"specialize_active_lora": "true"}, {"specialize_active_lora": "false"}),
    ({"enable_prompt_embeds": "True"}, {"enable_prompt_embeds": "0"}),
    ({"enable_batch_sharded_sampling": "1"}, {"enable_batch_sharded_sampling": "false"}),
    ({"kv_sharing_fast_prefill": "true"}, {"kv_sharing_fast_prefill": "false"}),
    ({"diffusion_config": '{"canvas_length": 8}'}, {"diffusion_config": "None"}),
    *(
        ({f"data_parallel_{name}_lb": "true"}, {f"data_parallel_{name}_lb": "false"})
        for name in ("external", "hybrid", "multi_port_external")
    ),
    *(({name: "0"}, {name: ""}) for name in ("data_parallel_rank", "data_parallel_start_rank")),
    (
        {"data_parallel_size_local": "1", "data_parallel_size": "2"},
        {"data_parallel_size_local": "2", "data_parallel_size": ""},
    ),
    ({"prefill_context_parallel_size": "2"}, {"prefill_context_parallel_size": "1"}),
    (
        {"dcp_q_replicate": "true", "decode_context_parallel_size": "2"},
        {"dcp_q_replicate": "false", "decode_context_parallel_size": ""},
    ),
    ({"offload_group_size": "1"}, {"offload_group_size": "0", "offload_backend": "uva"}),
    (
        {"kv_offloading_backend": "LMCache", "kv_offloading_size": "4"},
        {"kv_offloading_backend": "native", "kv_offloading_size": ""},
    ),
    (
        {"kv_transfer_config": connector("LMCacheConnectorV1")},
        {"kv_transfer_config": connector("OffloadingConnector")},
    ),
    (
        {"kv_transfer_config": inside_another("MooncakeConnector")},
        {"kv_transfer_config": inside_another("MooncakeStoreConnector")},
    ),
    ({"kv_transfer_config": connector("DecodeBenchConnector")}, {"kv_transfer_config": "None"}),
    (
        {"ec_transfer_config": connector("ECMooncakeConnector", "ec_connector")},
        {"ec_transfer_config": connector("ECExampleConnector", "ec_connector")},
    ),
    (
        {"mm_encoder_tp_mode": "data", "images": "true", "tensor_parallel_degree": "2"},
        {"mm_encoder_tp_mode": "weights", "images": "false", "tensor_parallel_degree": "1"},
    ),
    (
        {"mm_encoder_attn_dtype": "fp8", "language_model_only": "false"},
        {"language_model_only": "true", "mm_encoder_fp8_scale_path": "scales.json"},
    ),
]
ALWAYS = [
    (
        {"mm_processor_cache_gb": "0.5", "images": "true"},
        {"mm_processor_cache_gb": "0", "images": "false", "mm_processor_cache_type": "shm"},
    ),
    ({"default_mm_loras": '{"image": "a"}', "images": "true"}, {"default_mm_loras": "{}", "images": "false"}),
    ({"mm_encoder_only": "true", "images": "true"}, {"mm_encoder_only": "false", "images": "false"}),
    ({"runner": "pooling", "task": "text-generation"}, {"runner": "generate", "task": "text-embedding"}),
    ({"convert": "embed", "task": "text-classification"}, {"convert": "none", "task": ""}),
    ({"pooler_config": '{"pooling_type": "CLS"}'}, {"pooler_config": "{}", "task": "text-generation"}),
    ({"nnodes": "2", "data_parallel_size": "2"}, {"nnodes": "1", "data_parallel_size": "1"}),
    (
        {"distributed_executor_backend": "uni", "nnodes": "2"},
        {"distributed_executor_backend": "", "nnodes": ""},
    ),
    ({"mm_processor_cache_type": "shm", "nnodes": "2"}, {"mm_processor_cache_type": "lru", "nnodes": "1"}),
    ({"distributed_executor_backend": "external_launcher"}, {"distributed_executor_backend": "mp"}),
]


def refusal_of(options, folder, *, has_adapters=True):
    settings = load_settings(folder, options=options, variables={}).settings
    try:
        refuse_harmful_options(settings, has_adapters=has_adapters)
    except SettingsError as error:
        return str(error)
    return None


def test_every_option_is_in_exactly_one_class():
    names = [*{one.option for one in REFUSED}, *" ".join([TESTED_WITH_ADAPTERS, *HARMLESS.values()]).split()]
    assert sorted(names) == sorted(option_kinds())


@pytest.mark.parametrize(("harmful", "changes"), ONLY_WITH_ADAPTERS + ALWAYS)
def test_only_the_harmful_values_are_refused(harmful, changes, tmp_path):
    assert f"option.{next(iter(harmful))} is refused" in refusal_of(harmful, tmp_path)
    without_adapters = refusal_of(harmful, tmp_path, has_adapters=False)
    assert bool(without_adapters) == ((harmful, changes) in ALWAYS)
    for name, value in changes.items():
        assert refusal_of(harmful | {name: value}, tmp_path) is None, name


def test_each_refusal_has_a_case_that_gives_its_reason_and_fix(tmp_path):
    messages = [refusal_of(harmful, tmp_path) for harmful, _ in ONLY_WITH_ADAPTERS + ALWAYS]
    for refusal, message in zip(REFUSED, messages, strict=True):
        assert refusal.option in message and message.endswith(f"{refusal.reason}. {refusal.fix}.")


def test_no_template_is_refused():
    templates = ROOT.glob("serving_templates/*/serving.properties")
    assert {refusal_of({}, template.parent) for template in templates} == {None}


def names_given_values(file):
    """The names of a file's keyword arguments, and the keys of its dicts."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Dict):
            yield from (key.value for key in node.keys if isinstance(key, ast.Constant))


def test_the_options_called_tested_are_set_by_tests_that_compare_with_peft():
    given = {name for file in COMPARED_WITH_PEFT for name in names_given_values(file)}
    assert set(TESTED_WITH_ADAPTERS.split()) - given == set()


def test_the_page_says_what_the_table_says():
    page = (ROOT / "docs/vllm-options.md").read_text()
    sections = dict(section.split("\n", 1) for section in re.split(r"^##+ ", page, flags=re.MULTILINE)[1:])

    def rows(title):
        lines = [line for line in sections[title].replace("`", "").splitlines() if line.startswith("| ")]
        return [line.strip("| ").split(" | ") for line in lines[1:]]

    for title, only_with_adapters in (("With adapters", True), ("Always", False)):
        own = [one for one in REFUSED if one.only_with_adapters == only_with_adapters]
        assert rows(title) == [[one.option, one.when, one.reason, one.fix] for one in own]
    listed = sections["Tested with adapters"].split("\n\n")[1]
    assert re.findall(r"`(\w+)`", listed) == TESTED_WITH_ADAPTERS.split()
    assert rows("Harmless") == [[why, ", ".join(names.split())] for why, names in HARMLESS.items()]
