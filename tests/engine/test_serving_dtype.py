import pytest
import torch

from lorahost.checkpoint.model_files import open_model
from lorahost.checkpoint.verify import serving_dtype
from lorahost.settings import Settings
from tests.support.models import edit_json, make_model


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_the_type_that_adapters_are_judged_in_is_the_one_that_vllm_chooses(stored, in_config, tmp_path):
    from vllm.config.model import _get_and_verify_dtype
    from vllm.transformers_utils.config import get_config

    folder = make_model(tmp_path, dtype=stored)
    if not in_config:
        edit_json(folder / "config.json", dtype=...)
    chosen = _get_and_verify_dtype(str(folder), get_config(folder, False), "auto", is_pooling_model=False)
    settings = Settings(folder=folder)
    assert f"torch.{serving_dtype(settings, open_model(settings))}" == str(chosen)
