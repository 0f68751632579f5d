"""The model families that are tried, each as a tiny config of transformers' own architecture."""

from dataclasses import dataclass

import torch
import transformers

from tests.support.models import EOS, VOCAB, make_tokenizer

_TOKENS = {"vocab_size": VOCAB, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": EOS}
_SMALL = _TOKENS | {"hidden_size": 256, "num_hidden_layers": 2, "initializer_range": 0.05}
_MHA = _SMALL | {"intermediate_size": 512, "num_attention_heads": 4, "max_position_embeddings": 4096}
_GQA = _MHA | {"num_key_value_heads": 2}
# vLLM's CPU attention has no kernel for heads much smaller than this.
TEXT = _GQA | {"head_dim": 64}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
_MLA = _MHA | _ROUTED | {
    "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
_GROUPED_EXPERTS = {
    "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
_FOUR_LAYERS = {
    "num_hidden_layers": 4, "sliding_window": 16, "layer_types": _WINDOW["layer_types"] * 2,
    "vocab_size_per_layer_input": VOCAB,
}  # fmt: skip
_GEMMA4 = TEXT | _FOUR_LAYERS | {"global_head_dim": 128}
GEMMA3 = TEXT | _WINDOW | {"query_pre_attn_scalar": 64}
_QWEN3_5 = TEXT | _DELTA_NET | {
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    }
}  # fmt: skip
QWEN_VL = _GQA | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
}
TOWER = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 56, "patch_size": 14, "initializer_range": 0.05,
}  # fmt: skip
_GEMMA4_TOWER = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "position_embedding_size": 64,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64,
}  # fmt: skip
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "out_hidden_size": 256,
}
_QWEN_IMAGE_IDS = {
    "image_token_id": 316, "video_token_id": 317, "vision_start_token_id": 318, "vision_end_token_id": 319,
}  # fmt: skip
_GPT2_NAMES = _TOKENS | {"n_embd": 256, "n_layer": 2, "n_head": 4, "initializer_range": 0.05}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    # bfloat16 only where vLLM cannot run it in float32 on a CPU.
    dtype: str = "float32"


FAMILIES = {
    # vLLM keeps the parameters of its activation in bfloat16, whatever the model's type.
    "Apertus": Family("apertus", _GQA | {"max_position_embeddings": 65536}, "bfloat16"),
    "Arcee": Family("arcee", TEXT),
    "BLOOM": Family("bloom", _SMALL | {"n_head": 4}),
    "Cohere": Family("cohere", _GQA | {"logit_scale": 0.5, "use_qk_norm": True}),
    # The prompt fits in the window, as vLLM's is one token longer than transformers' on purpose.
    "Cohere-2": Family("cohere2", _GQA | _WINDOW | {"logit_scale": 0.5, "sliding_window": 128}),
    "DeepSeek-V3": Family(
        "deepseek_v3", _MLA | _GROUPED_EXPERTS | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    ),
    "ERNIE-4.5": Family("ernie4_5", TEXT),
    "EXAONE-4": Family("exaone4", TEXT | _WINDOW),
    "Falcon": Family(
        "falcon", _SMALL | {"num_attention_heads": 4, "num_kv_heads": 2, "new_decoder_architecture": True}
    ),
    "Falcon-H1": Family("falcon_h1", TEXT | _MAMBA | {"mamba_d_ssm": 512}),
    "Gemma": Family("gemma", TEXT),
    "Gemma-2": Family("gemma2", GEMMA3),
    "Gemma-3": Family(
        "gemma3",
        {"text_config": GEMMA3, "vision_config": TOWER, "mm_tokens_per_image": 4}
        | {"boi_token_index": 317, "eoi_token_index": 318, "image_token_index": 319},
    ),
    "Gemma-3 text": Family("gemma3_text", GEMMA3),
    "Gemma-3n text": Family(
        "gemma3n_text",
        TEXT
        | _FOUR_LAYERS
        | {"num_kv_shared_layers": 2, "laurel_rank": 16, "hidden_size_per_layer_input": 32}
        | {"activation_sparsity_pattern": [0.0] * 4},
    ),
    "Gemma-4": Family(
        "gemma4",
        {"text_config": _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}}
        | {
            "vision_config": _GEMMA4_TOWER,
            "image_token_id": 316,
            "video_token_id": 317,
            "audio_token_id": 318,
        },
    ),
    "Gemma-4 text, keys as values": Family(
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    ),
    "Gemma-4 text, shared keys": Family(
        "gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}
    ),
    "GLM-4": Family("glm4", TEXT),
    "GLM-4.5": Family("glm4_moe", TEXT | _ROUTED | _GROUPED_EXPERTS | {"use_qk_norm": True}),
    "GPT-2": Family("gpt2", _GPT2_NAMES),
    "GPT-J": Family("gptj", _GPT2_NAMES | {"rotary_dim": 32}),
    "GPT-NeoX": Family("gpt_neox", _MHA),
    "gpt-oss": Family(
        "gpt_oss",
        TEXT
        | _WINDOW
        | {"intermediate_size": 256, "max_position_embeddings": 131072}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "Granite": Family(
        "granite",
        _GQA
        | {"embedding_multiplier": 12.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}
        | {"attention_multiplier": 0.1, "tie_word_embeddings": True},
    ),
    "Granite hybrid": Family(
        "granitemoehybrid",
        _GQA
        | _MAMBA
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"shared_intermediate_size": 512, "position_embedding_type": "nope", "attention_multiplier": 0.1},
    ),
    "Granite MoE": Family("granitemoe", _GQA | {"num_local_experts": 4, "attention_multiplier": 0.1}),
    "Jamba": Family(
        "jamba",
        _GQA
        | {"num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"use_mamba_kernels": False},
    ),
    "LFM2": Family(
        "lfm2", _GQA | {"layer_types": ["conv", "full_attention"], "conv_dim": 256, "block_dim": 256}
    ),
    "Llama": Family("llama", TEXT),
    "Llama-4 text": Family(
        "llama4_text",
        TEXT
        | {"intermediate_size_mlp": 512, "num_local_experts": 4, "interleave_moe_layer_step": 2}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 1024},
    ),
    "Mamba-2": Family(
        "mamba2", _SMALL | {"num_heads": 8, "head_dim": 64, "state_size": 16, "n_groups": 2, "chunk_size": 16}
    ),
    "Mistral": Family("mistral", TEXT | {"sliding_window": 16}),
    "Mistral-3": Family(
        "mistral3",
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER | {"head_dim": 64}}
        | {"image_token_index": 319},
    ),
    "Mixtral": Family("mixtral", TEXT | {"num_local_experts": 4}),
    "Nemotron": Family("nemotron", TEXT),
    "Nemotron-H": Family(
        "nemotron_h",
        {key: value for key, value in TEXT.items() if key != "num_hidden_layers"}
        | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 8, "mamba_head_dim": 64}
        | {"ssm_state_size": 16, "n_groups": 2, "chunk_size": 16},
    ),
    "OLMo-3": Family("olmo3", _GQA | _WINDOW),
    "OLMoE": Family("olmoe", _GQA | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}),
    "OPT": Family("opt", _SMALL | {"num_attention_heads": 4, "ffn_dim": 512, "init_std": 0.05}),
    "Phi-2": Family("phi", _MHA),
    "Phi-4-mini": Family("phi3", _GQA | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "Qwen2": Family("qwen2", _GQA),
    "Qwen2-MoE": Family(
        "qwen2_moe", _GQA | _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128}
    ),
    "Qwen2.5-VL": Family(
        "qwen2_5_vl",
        {"text_config": QWEN_VL, "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1]}}
        | _QWEN_IMAGE_IDS,
    ),
    "Qwen3": Family("qwen3", TEXT | {"tie_word_embeddings": True}),
    "Qwen3-MoE": Family("qwen3_moe", TEXT | _ROUTED | {"num_experts": 4}),
    # Both experts are always chosen, so rounding to 16 bits cannot change the routing.
    "Qwen3-Next": Family(
        "qwen3_next",
        TEXT | _DELTA_NET | _ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 128},
        "bfloat16",
    ),
    "Qwen3.5": Family(
        "qwen3_5", {"text_config": _QWEN3_5, "vision_config": QWEN_TOWER} | _QWEN_IMAGE_IDS, "bfloat16"
    ),
    "Qwen3.5 text": Family("qwen3_5_text", _QWEN3_5, "bfloat16"),
    "Seed-OSS": Family("seed_oss", TEXT),
    "StableLM": Family("stablelm", _GQA),
    "StarCoder2": Family("starcoder2", _GQA),
}


def _auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def write_base(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **family.config)
    model = _auto_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # These start as constants, which would hide one that is misplaced.
            if name.endswith("bias") or parameter.std() == 0:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.to(getattr(torch, family.dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_base(folder):
    auto_class = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
