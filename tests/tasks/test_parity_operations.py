"""The store, the registry, a rollout and `check --against-peft`, with the trainers' own adapters."""

import re
import shutil

import pytest
import torch

from tests.support.commands import lorahost
from tests.support.models import edit_json
from tests.support.server import VERSION, together, until, upload
from tests.support.zoo_peft import edit_tensors
from tests.tasks import bases
from tests.tasks.classifiers import RECIPES, classifier, reference
from tests.tasks.embedders import embedder
from tests.tasks.parity import TOLERANCE, PoolingServer, assert_answers, difference, question
from tests.tasks.rerankers import reranker
from tests.tasks.texts import TEXTS

TASK = "text-classification"


def served_as(name, recipe):
    logits, labels = reference("bert", recipe).logits(TEXTS), RECIPES[recipe].labels
    return question(name, logits, PoolingServer.predict, TEXTS, labels, raw_scores=True)


def test_a_rollout_changes_the_number_of_labels_on_every_replica(prefix, stored_as):
    for name in ("stars", "tags"):
        upload(classifier("bert", name), f"{prefix}/store/acme/{name}")
    stored = [served_as(f"acme/{name}", name) for name in ("stars", "tags")]
    folder = stored_as(bases.bert(), "tp1", f"--task={TASK}")
    options = {"adapter_store": f"{prefix}/store", "adapter_registry": f"{prefix}/registry"}
    options |= {"adapter_refresh_interval": 0.2, "adapter_features": "dora"}
    expected = {recipe: reference("bert", recipe).logits(TEXTS) for recipe in ("spam", "topic")}

    def version_of_answer(server, recipes):
        reply = server.post("/classify", {"model": "mail", "input": TEXTS, "use_activation": False})
        assert reply.ok, reply.text
        recipe, rows = recipes[reply.headers[VERSION]], reply.json()["data"]
        assert difference(torch.tensor([row["probs"] for row in rows]), expected[recipe]) < TOLERANCE
        labels = [RECIPES[recipe].labels[number] for number in expected[recipe].argmax(-1)]
        assert [row["label"] for row in rows] == labels
        return recipe

    with PoolingServer(folder, task=TASK, **options) as first:
        assert_answers(first, stored)
        current = first.register("mail", classifier("bert", "spam")).headers[VERSION]
        first.admin("POST", "/adapters/mail/update", src=classifier("bert", "topic"), traffic=50)
        recipes = {current: "spam", first.listed()["mail"]["candidate"]["version"]: "topic"}
        # It has never seen their sources, so the heads and labels reach it through the registry.
        with PoolingServer(folder, task=TASK, **options) as second:
            for server in (first, second):
                seen = together(lambda one: version_of_answer(one, recipes), [server] * 30)
                assert set(seen) == {"spam", "topic"}
                versions = [served_as(f"mail@{digest[:8]}", recipe) for digest, recipe in recipes.items()]
                assert_answers(server, (stored + versions) * 2)
            for action, recipe in (("promote", "topic"), ("rollback", "spam")):
                now = second.admin("POST", f"/adapters/mail/{action}").headers[VERSION]
                assert recipes[now] == recipe
                until(lambda now=now: first.listed()["mail"]["version"] == now)
                assert_answers(first, [served_as("mail", recipe)] * 8)


@pytest.mark.parametrize(
    ("base", "adapters", "task"),
    [
        (bases.minilm, lambda: [embedder("minilm", name) for name in ("trained", "prompted", "dense")], None),
        (bases.qwen3, lambda: [embedder("qwen3", name) for name in ("last", "mean")], None),
        (bases.ms_marco, lambda: [reranker(name) for name in ("trained", "all-linear")], None),
        (bases.bert, lambda: [classifier("bert", name) for name in ("topic", "spam")], TASK),
        (bases.llama, lambda: [classifier("llama", name) for name in ("stars", "padded")], TASK),
    ],
    ids=["minilm", "qwen3", "ms_marco", "bert", "llama"],
)
def test_check_against_peft(base, adapters, task):
    variables = {"OPTION_TASK": task} if task else {}
    words = ("check", base(), *adapters(), "--against-peft", "--prompt", TEXTS[2])
    output = lorahost(*words, variables=variables).output
    rows = re.findall(r"^(.+): largest .+ difference from PEFT (\S+) \(its effect: (\S+)\)$", output, re.M)
    assert [row[0] for row in rows] == list(map(str, adapters())), output
    assert all(float(off) < TOLERANCE and float(effect) > 20 * TOLERANCE for _, off, effect in rows), output


def test_a_classifier_that_did_not_save_its_random_pooler_is_refused(tmp_path):
    """PEFT saves only `classifier` unless told more, so not even it could give the trained answers again."""
    folder = shutil.copytree(classifier("masked_bert", "topic"), tmp_path / "adapter")
    edit_tensors(folder, lambda tensors: {key: one for key, one in tensors.items() if "pooler" not in key})
    edit_json(folder / "adapter_config.json", modules_to_save=["classifier", "score"])
    output = lorahost("check", bases.masked_bert(), folder, variables={"OPTION_TASK": TASK}, status=1).output
    assert "REFUSED" in output and "modules_to_save" in output
