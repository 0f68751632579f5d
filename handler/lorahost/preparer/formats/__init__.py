"""One reader for each trainer's files. All of them return a `ParsedAdapter`."""

from pathlib import Path

from lorahost.adapters.sources import file_names
from lorahost.adapters.text_files import read_json
from lorahost.preparer.convert.adapter_pooler import transformers_head
from lorahost.preparer.convert.adapter_task import check_task, has_classifier, other_task
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.base_name import other_base_warning
from lorahost.preparer.convert.module_names import ModuleResolver
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter
from lorahost.preparer.convert.tensor_io import read_weights
from lorahost.preparer.formats.mistral import read_mistral, reorder_rotary_rows
from lorahost.preparer.formats.mlx import read_mlx
from lorahost.preparer.formats.peft import read_peft
from lorahost.preparer.formats.peft_config import parse_config
from lorahost.preparer.formats.peft_head import read_backbone_only, read_with_head
from lorahost.preparer.formats.tensorrt import read_tensorrt
from lorahost.tasks import Task
from lorahost.text import Json


def read_adapter(folder: Path, base: BaseCheckpoint, max_size: int) -> ParsedAdapter:
    pair = file_names.find_pair({path.name for path in folder.iterdir()}, "It")
    resolver = ModuleResolver(base.layout)
    config = {} if pair == file_names.TENSORRT else read_json(folder / pair.config)
    is_mlx = "peft_type" not in config and (pair == file_names.MLX or "lora_parameters" in config)
    if base.task.pools and (is_mlx or pair in (file_names.TENSORRT, file_names.MISTRAL)):
        raise other_task(
            f"Its {pair.weights} is from a trainer of text generators", Task.GENERATION, base.task
        )
    if pair == file_names.TENSORRT:
        return read_tensorrt(folder / pair.config, folder / pair.weights, resolver)
    if pair == file_names.MISTRAL:
        parsed = read_mistral(config, read_weights(folder / pair.weights, max_size), resolver)
    elif is_mlx:
        parsed = read_mlx(config, read_weights(folder / pair.weights, max_size), resolver)
    else:
        parsed = _read_peft_for_task(folder, config, folder / pair.weights, base, resolver, max_size)
    reorder_rotary_rows(parsed, base)
    # mlx-lm calls it `model`.
    if warning := other_base_warning(config.get("base_model_name_or_path", config.get("model")), base.names):
        parsed.warnings.append(warning)
    return parsed


def _read_peft_for_task(
    folder: Path, fields: Json, weights: Path, base: BaseCheckpoint, resolver: ModuleResolver, max_size: int
) -> ParsedAdapter:
    config, tensors = parse_config(fields), read_weights(weights, max_size)
    warning = check_task(folder, fields, tensors, base.task)
    if not base.task.pools:
        parsed = read_peft(config, tensors, resolver)
    elif head := transformers_head(folder, base, has_head_tensors=has_classifier(tensors)):
        parsed = read_with_head(config, tensors, base, head)
    else:
        parsed = read_backbone_only(config, tensors, base)
    parsed.warnings += [warning] if warning else []
    return parsed
