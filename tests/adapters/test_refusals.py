import re

import pytest

from lorahost.errors import AdapterRefused
from tests.support.zoo import BROKEN
from tests.support.zoo_broken import small


@pytest.mark.parametrize("name", BROKEN)
def test_broken_adapter_is_refused_with_its_reason(name, tiny, prepare, tmp_path):
    build, pattern = BROKEN[name]
    for family in ("llama", "qwen2") if "regex" not in name else ("phi3",):
        src = build(tiny(family), tmp_path / family)
        with pytest.raises(AdapterRefused) as refusal:
            prepare(src, family, label="tenant-7")
        message = str(refusal.value)
        assert re.search(pattern, message), message
        assert "tenant-7" in message
        assert str(tmp_path.parent) not in message


def test_the_adapter_that_the_broken_ones_start_from_is_sound(prepare, tmp_path):
    preparation = prepare(small(tmp_path))
    assert (preparation.prepared.summary.rank, preparation.warnings) == (8, [])
