"""How much a model's attention keeps for each token, from transformers' config."""

from dataclasses import dataclass
from typing import Any, NamedTuple

_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "moe", "mlp")
# The kinds of layer that look back over a window, and the field that has its size.
_WINDOWS = {
    "sliding_attention": "sliding_window",
    "hybrid_sliding": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


class AttentionLayer(NamedTuple):
    """What one layer caches."""

    # The key-value heads, which the ranks divide among them.
    heads: int
    # The values of one head for one token: its key and its value, or MLA's one latent.
    width: int
    # The most tokens that it looks back over. None for all.
    window: int | None


@dataclass(frozen=True)
class KvCacheShape:
    """The layers that cache tokens. A recurrent layer's state does not grow with them, and is left out."""

    layers: tuple[AttentionLayer, ...] = ()
    # 0 where the config names no limit.
    max_positions: int = 0

    def values(self, tokens: int, tensor_parallel: int) -> int:
        """The values that one rank caches for a request of this length."""
        return sum(
            max(1, heads // tensor_parallel) * width * min(tokens, window or tokens)
            for heads, width, window in self.layers
        )


def kv_cache_shape(text: Any, hidden: int) -> KvCacheShape:
    """`text` is the config of the language model."""
    count = getattr(text, "num_hidden_layers", None) or 0
    configs = list(text.per_layer_config) if text.is_heterogeneous else [text] * count
    kinds = getattr(text, "layer_types", None) or [
        "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
        for config in configs
    ]
    # The last layers of some models read the cache of earlier ones.
    own = count - (getattr(text, "num_kv_shared_layers", None) or 0)
    layers = tuple(
        _layer(config, kind, hidden)
        for config, kind in zip(configs[:own], kinds, strict=False)
        if kind not in _WITHOUT_CACHE
    )
    return KvCacheShape(layers, getattr(text, "max_position_embeddings", None) or 0)


def _layer(config: Any, kind: str, hidden: int) -> AttentionLayer:
    if latent := getattr(config, "kv_lora_rank", None):
        return AttentionLayer(1, latent + config.qk_rope_head_dim, None)
    heads = getattr(config, "num_attention_heads", None) or 1
    return AttentionLayer(
        getattr(config, "num_key_value_heads", None) or heads,
        2 * (getattr(config, "head_dim", None) or hidden // heads),
        getattr(config, _WINDOWS[kind], None) if kind in _WINDOWS else None,
    )
