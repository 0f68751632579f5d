"""The names of the files that describe a pooler, beside a model's weights or an adapter's."""

CONFIG_FILE = "config.json"
LABEL_FILES = ("labels.json", "id2label.json", "label2id.json", "labels.txt")

# sentence-transformers' files, besides modules.json.
MODEL_FILE = "config_sentence_transformers.json"
# The Transformer module's options. It reads the first of these that has any.
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# The most modules that a model may have, each in its own folder.
MAX_MODULES = 16
# In the folder of a module, beside its `CONFIG_FILE`, in order of preference.
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
