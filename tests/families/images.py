"""Vision-language models with their image processors, and chat with images judged against PEFT."""

import base64
import io
import re

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families.configs import GEMMA3, QWEN_TOWER, QWEN_VL, TEXT, TOWER, Family, load_base, write_base
from tests.families.trial import DECODED, Trial
from tests.support.models import VOCAB, largest_difference, make_tokenizer

_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
# Room for the image tokens, which come after the ordinary ones.
_WIDER = {"vocab_size": VOCAB + 64}


def _tokenizer(**special):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.bos_token = tokenizer.eos_token
    tokenizer.add_special_tokens({"extra_special_tokens": list(special.values())})
    tokenizer._set_model_specific_special_tokens(special)
    return tokenizer


def _idefics3():
    tokenizer = _tokenizer(image_token="<image>")
    tokenizer.add_tokens([f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)], True)
    tokenizer.add_tokens(["<global-img>"], True)
    tiles = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**tiles), tokenizer, 4, _TEMPLATE.replace("IMAGE", "<image>")
    )
    config = {"text_config": TEXT | _WIDER | {"model_type": "llama"}, "vision_config": TOWER}
    return Family("idefics3", config | {"image_token_id": VOCAB, "pad_token_id": 0}), processor


def _gemma3():
    tokenizer = _tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    # vLLM merges the line breaks around an image, as Gemma's vocabulary does.
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer,
        _TEMPLATE.replace("IMAGE", "<start_of_image>"),
        image_seq_length=4,
    )
    ids = {"boi_token_index": VOCAB, "eoi_token_index": VOCAB + 1, "image_token_index": VOCAB + 2}
    config = {"text_config": GEMMA3 | _WIDER, "vision_config": TOWER | {"vision_use_head": False}}
    return Family("gemma3", config | ids | {"mm_tokens_per_image": 4}), processor


def _llava():
    square = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**square),
        _tokenizer(image_token="<image>"),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE.replace("IMAGE", "<image>"),
    )
    config = {"text_config": TEXT | _WIDER, "vision_config": TOWER | {"num_hidden_layers": 3}}
    return Family("llava", config | {"image_token_index": VOCAB, "image_seq_length": 16}), processor


def _qwen2_5_vl():
    names = {"image": "image_pad", "video": "video_pad", "vision_start": None, "vision_end": None}
    tokenizer = _tokenizer(**{f"{role}_token": f"<|{name or role}|>" for role, name in names.items()})
    size = {"shortest_edge": 56**2, "longest_edge": 112**2}
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(size=size),
        _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    config = {"text_config": QWEN_VL | _WIDER, "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1]}}
    ids = {f"{role}_token_id": VOCAB + number for number, role in enumerate(names)}
    return Family("qwen2_5_vl", config | ids), processor


# A function that describes a tiny one, or a real one's hub id.
IMAGE_FAMILIES = {
    "Gemma-3": _gemma3,
    "Idefics3": _idefics3,
    "LLaVA": _llava,
    "Qwen2.5-VL": _qwen2_5_vl,
    "SmolVLM-256M-Instruct": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def _name_as_published(path):
    """Published CLIP and SigLIP towers have a prefix that transformers no longer writes, and vLLM needs."""
    tensors = {
        re.sub(r"^vision_tower\.", "vision_tower.vision_model.", name): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})


def picture(seed=0, size=(96, 24)):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def encoded(image, file_format="PNG"):
    image.save(file := io.BytesIO(), file_format)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_body(*urls, **fields):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [
        {"role": "user", "content": [*content, {"type": "text", "text": "What is this a picture of?"}]}
    ]
    body = {"messages": messages, "max_tokens": DECODED, "temperature": 0, "ignore_eos": True}
    return body | {"logprobs": True, "prompt_logprobs": 0, "return_token_ids": True} | fields


def image_adapter_kinds(model):
    text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    tower = set(model.get_encoder("image").modules()) - text
    parts, norms = {"tower": [], "connector": []}, []
    for name, module in model.named_modules():
        if module not in text and isinstance(module, torch.nn.Linear):
            parts["tower" if module in tower and "merger" not in name else "connector"].append(name)
        elif module in tower and "Norm" in type(module).__name__:
            norms.append(name)
    kinds = {
        "all-linear": {"target_modules": "all-linear"},
        **{part: {"target_modules": names} for part, names in parts.items() if names},
        "DoRA": {"target_modules": "all-linear", "use_dora": True},
        "norm of the tower": {"target_modules": parts["tower"][:1], "modules_to_save": norms},
    }
    if getattr(model.config, "vision_feature_layer", None) != -2:
        return kinds
    # The model takes its features from before these, so training would leave them as they were.
    last = model.config.vision_config.num_hidden_layers - 1
    untrained = rf"vision_tower\.(encoder\.layers\.{last}\.|post_layernorm)"
    return {name: arguments | {"untrained": untrained} for name, arguments in kinds.items()}


class ImageTrial(Trial):
    """A trial in which every request holds the same image, so that a cache shared by adapters would show."""

    options = Trial.options | {"images": True, "max_model_len": 2048, "max_num_batched_tokens": 2048}

    @classmethod
    def of(cls, family, root, wanted=None, dtype="float32"):
        source, base = IMAGE_FAMILIES[family], root / "base"
        if callable(source):
            described, processor = source()
            write_base(described, base)
            _name_as_published(base / "model.safetensors")
        else:
            processor = transformers.AutoProcessor.from_pretrained(source)
            load_base(source).save_pretrained(base)
        processor.save_pretrained(base)
        trial = cls(root, dtype, {None: load_base(base)})
        trial.processor = transformers.AutoProcessor.from_pretrained(base)
        trial.add(image_adapter_kinds(trial.references[None]), wanted)
        return trial

    def ask(self, server, name):
        body = chat_body(data_url(encoded(picture())), model=name)
        # A published model's encoder takes minutes on one thread of a busy machine.
        return server.post("/v1/chat/completions", body, timeout=600)

    def read(self, reply):
        (choice,) = reply["choices"]
        prompt = zip(reply["prompt_token_ids"][1:], reply["prompt_logprobs"][1:], strict=True)
        scores = [position[str(token)]["logprob"] for token, position in prompt]
        return choice["token_ids"], scores + [token["logprob"] for token in choice["logprobs"]["content"]]

    @torch.no_grad()
    def expected(self, name, decoded=(), images=None):
        images = [picture()] if images is None else images
        (message,) = chat_body()["messages"]
        content = [{"type": "image"}] * len(images) + message["content"]
        text = self.processor.apply_chat_template(
            [message | {"content": content}], add_generation_prompt=True
        )
        inputs = dict(
            self.processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")
        )
        tail = torch.tensor([decoded], dtype=torch.long)
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], torch.zeros_like(tail)], 1)
        ids = inputs["input_ids"] = torch.cat([inputs["input_ids"], tail], 1)
        logits = self.references[name](**inputs | {"attention_mask": torch.ones_like(ids)}).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()

    def difference(self, name, reply, images):
        decoded, scores = self.read(reply)
        return largest_difference(scores, self.expected(name, decoded, images))
