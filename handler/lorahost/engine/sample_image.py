"""The prompt with one image on which start-up tries a model's encoder."""

from PIL import Image
from vllm.inputs import MultiModalDataDict
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo


def image_prompt(
    processor: BaseMultiModalProcessor[BaseProcessingInfo],
) -> tuple[list[int], MultiModalDataDict]:
    """Token ids and media, for vLLM's multimodal processor."""
    if text := processor.dummy_inputs.get_dummy_text({"image": 1}):
        # A thin one, as some models scale the longer side to a fixed size and then cut it into tiles.
        return processor.info.get_tokenizer().encode(text), {"image": [Image.new("RGB", (256, 64), "grey")]}
    # Where a prompt has no text for an image, its tokens depend on the image. vLLM has a large one ready.
    config = processor.info.ctx.model_config
    limits = config.get_multimodal_config().limit_per_prompt
    inputs = processor.get_dummy_inputs(config.max_model_len, {"image": 1}, limits)
    return list(inputs.prompt), {"image": inputs.mm_data_items["image"].get_all()}
