"""What a pooler needs to know of the model beneath it."""

from dataclasses import dataclass
from pathlib import Path

from lorahost.checkpoint.pooling.config_files import read_value
from lorahost.errors import CheckpointError
from lorahost.text import Json

# The first that a config has is the size of a hidden state. OPT projects its own to the first.
_SIZE_FIELDS = ("word_embed_proj_dim", "hidden_size", "n_embd", "d_model", "dim")
# These give the padding token no position of its own.
LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert")
# The encoders that vLLM has a class for, and that are tested against transformers.
ENCODERS = ("bert", *LIKE_ROBERTA, "modernbert")


@dataclass(frozen=True)
class Backbone:
    """The base's config.json with transformers' defaults, and the folder that holds its tokenizer."""

    folder: Path
    config: Json

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config") or self.config

    @property
    def hidden_size(self) -> int:
        for name in _SIZE_FIELDS:
            if isinstance(size := self.text_config.get(name), int) and size > 0:
                return size
        raise CheckpointError("config.json has no `hidden_size`. Add the size of the model's hidden states.")

    @property
    def max_positions(self) -> int | None:
        count = self.text_config.get("max_position_embeddings") or self.text_config.get("n_positions")
        return count if isinstance(count, int) and count > 0 else None


def read_backbone(folder: Path) -> Backbone:
    from transformers import CONFIG_MAPPING

    config = read_value(folder, "config.json")
    if config["model_type"] in CONFIG_MAPPING:
        built_in = CONFIG_MAPPING[config["model_type"]]
        # Some classes, such as those that join two models, have no defaults.
        config = ({} if built_in.has_no_defaults_at_init else built_in().to_dict()) | config
    return Backbone(folder, config)
