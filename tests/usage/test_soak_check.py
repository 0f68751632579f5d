"""The soak's check of the usage log passes a true log, and fails each kind of false one."""

from types import SimpleNamespace

import pytest

from benchmarks import usage_check
from tests.support.server import VERSION
from tests.usage.conftest import RECORD, store


def reply(request_id, body=None, status=200):
    headers = {"x-request-id": request_id, VERSION: "v"}
    return SimpleNamespace(ok=status == 200, status_code=status, headers=headers, json=lambda: body)


def line(request_id, name, *counts):
    return RECORD._make((RECORD.time, request_id, name, name, "v", *counts))


TRUE = [
    line("whole", "a", 140, 128, 8, 200),
    line("left", "a", 1, 0, 9, 499),
    line("refused", "c", 0, 0, 0, 404),
    line("list", "b", 10, 0, 4, 200),
    line("list", "a", 5, 0, 2, 200),
]


@pytest.fixture
def counts():
    counts = usage_check.ClientCounts()
    usage = {"prompt_tokens": 140, "completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 128}}
    counts.count_openai(reply("whole", {"usage": usage}), "a")
    counts.count_hang_up(reply("left"), "a", prompt=1, read=3, most=1000)
    counts.count_openai(reply("refused", status=404), "c")
    counts.count_lmi(
        reply("list", [{"details": {"prompt_tokens": 5, "generated_tokens": 2}}] * 3), list("bab")
    )
    return counts


def test_a_true_log_passes_and_its_sums_are_compared(counts, tmp_path):
    store(tmp_path, TRUE)
    assert counts.differences(str(tmp_path)) == []
    counts.expected["whole"][0]["generated_tokens"] = 7
    assert (
        "gives 19 for ('a', 'generated_tokens'), and the clients counted 18"
        in counts.differences(str(tmp_path))[-1]
    )


@pytest.mark.parametrize(
    "lines",
    [
        TRUE[1:],
        TRUE[:-1],
        [*TRUE, TRUE[0]],
        [*TRUE, RECORD],
        [TRUE[0]._replace(cached_tokens=0), *TRUE[1:]],
        [TRUE[0], TRUE[1]._replace(generated_tokens=2), *TRUE[2:]],
    ],
    ids=["lost", "one of a list lost", "doubled", "never sent", "miscounted", "less than was read"],
)
def test_a_false_log_fails(lines, counts, tmp_path, monkeypatch):
    monkeypatch.setattr(usage_check, "_differences_of_sums", lambda *_: [])
    store(tmp_path, lines)
    assert len(counts.differences(str(tmp_path))) == 1
