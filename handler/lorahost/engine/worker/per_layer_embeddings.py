"""Gives a text-only Gemma-3n its per-layer embeddings, which vLLM looks up only in the multimodal model."""

from torch import Tensor
from vllm.model_executor.models.gemma3n import Gemma3nSelfDecoder

from lorahost.engine import patch_table

_forward = Gemma3nSelfDecoder.forward


def look_up_per_layer_embeddings() -> None:
    patch_table.PER_LAYER_EMBEDDINGS.apply(_forward_with_embeddings)


def _forward_with_embeddings(
    decoder: Gemma3nSelfDecoder,
    input_ids: Tensor | None,
    positions: Tensor,
    inputs_embeds: Tensor | None = None,
    per_layer_inputs: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor]:
    if per_layer_inputs is None and input_ids is not None:
        embeddings = decoder.get_per_layer_input_embeddings(input_ids)
        per_layer_inputs = embeddings.view(input_ids.shape[0], decoder.config.num_hidden_layers, -1)
    return _forward(decoder, input_ids, positions, inputs_embeds, per_layer_inputs, **others)
