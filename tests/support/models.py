"""Tiny random models of the real architectures, and transformers' log-probs as the reference."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 320
EOS = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 20480,
    "initializer_range": 0.05,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "mistral": {"tie_word_embeddings": False, "sliding_window": 128},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {"tie_word_embeddings": False, "original_max_position_embeddings": 20480},
    "gemma2": {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 128},
    "mixtral": {"tie_word_embeddings": False, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_tokenizer():
    """One token a byte, so that multi-byte characters span tokens; then EOS, then a few merges."""
    vocab = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocab["<|endoftext|>"] = EOS
    merges = [(left, right) for left in "zqjxkvw" for right in "ZQJXKVWYB"][: VOCAB - len(vocab)]
    vocab |= {left + right: EOS + 1 + index for index, (left, right) in enumerate(merges)}
    core = Tokenizer(models.BPE(vocab, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def make_model(folder, family="llama", *, dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **(_SHAPE | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # Norms and biases start as constants, which would hide one that is never loaded.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def edit_json(path, **changes):
    """Sets keys; the value ... removes one."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


@torch.no_grad()
def token_logprobs(model, ids):
    """The log-prob of each token after the first, given those before it."""
    ids = torch.tensor([ids])
    scores = model(input_ids=ids).logits[0, :-1].float().log_softmax(-1)
    return scores.gather(1, ids[0, 1:, None])[:, 0].tolist()


def largest_difference(left, right):
    return (torch.tensor(left) - torch.tensor(right)).abs().max().item()


def quantise(source, packed_folder, twin_folder, method="awq", *, in_floats=(), group=128, head=False):
    """Rounds every projection to 4 bits. Writes that checkpoint, and its dequantised twin in floats."""
    packed, twin = {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        module = key.removesuffix(".weight")
        if not module.endswith(("_proj", "lm_head") if head else "_proj") or module in in_floats:
            packed[key], twin[key] = weight.bfloat16(), weight.bfloat16().float()
            continue
        groups = weight.float().T.reshape(-1, group, len(weight))
        if method == "awq":
            scales = ((groups.amax(1) - groups.amin(1)) / 15).bfloat16().float()
            zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        else:
            scales = (groups.abs().amax(1) / 7).bfloat16().float()
            zeros = torch.full_like(scales, 8)
        levels = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15)
        twin[key] = ((levels - zeros[:, None]) * scales[:, None]).flatten(0, 1).T.contiguous()
        levels = levels.flatten(0, 1)
        packed[f"{module}.scales"] = scales.bfloat16()
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            packed[f"{module}.qweight"], packed[f"{module}.qzeros"] = (
                _pack(levels, order),
                _pack(zeros, order),
            )
        else:
            packed[f"{module}.qweight"] = _pack(levels.T, range(8)).T.contiguous()
            packed[f"{module}.qzeros"] = _pack(zeros - 1, range(8))
            packed[f"{module}.g_idx"] = torch.arange(len(levels), dtype=torch.int32) // group
    for folder, tensors in ((packed_folder, packed), (twin_folder, twin)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    details = {"zero_point": True, "version": "gemm"} if method == "awq" else {"sym": True, "desc_act": False}
    quantisation = {"quant_method": method, "bits": 4, "group_size": group, **details} | (
        {"lm_head": True} if head else {}
    )
    edit_json(packed_folder / "config.json", dtype="bfloat16", quantization_config=quantisation)
    edit_json(twin_folder / "config.json", dtype="float32")
    return packed_folder, twin_folder


def _pack(levels, order):
    nibbles = levels.reshape(len(levels), -1, 8)[:, :, list(order)].long()
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
