"""Serves one family's base and adapters, and judges each against PEFT."""

from typing import Literal, NamedTuple

from tests.families.adapters import adapter_kinds, write_adapter
from tests.families.configs import FAMILIES, load_base, write_base
from tests.support.commands import Command
from tests.support.models import largest_difference, token_logprobs
from tests.support.server import PROMPT, Server, together

# Longer than the tiny models' sliding windows, and long enough for the CPU's matrix products.
IDS = PROMPT * 3
DECODED = 3
TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}
# An adapter must move a log-prob by this much, or leaving it out would pass too.
LEAST_EFFECT = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.45}
# Adapters are made stronger until they do this.
WANTED_EFFECT = {"float32": 0.045, "float16": 0.2, "bfloat16": 0.675}


class Outcome(NamedTuple):
    verdict: Literal["exact", "refused", "wrong", "crashed", "no effect"]
    detail: str


class Trial:
    """A base with its adapters on disk, and PEFT's model for each. None stands for the base."""

    options = {  # noqa: RUF012
        "adapter_features": "all", "max_lora_rank": 32, "max_model_len": 256, "max_rolling_batch_size": 8,
        "max_num_batched_tokens": 256,
    }  # fmt: skip

    def __init__(self, root, dtype, references):
        self.root, self.dtype, self.references = root, dtype, references
        self._effects = {None: 0.0}

    @classmethod
    def of(cls, family, root, wanted=None):
        """`wanted` names kinds of adapter. By default it is all that the family has."""
        model = load_base(write_base(FAMILIES[family], root / "base"))
        trial = cls(root, FAMILIES[family].dtype, {None: model})
        trial.add(adapter_kinds(model), wanted)
        return trial

    def add(self, kinds, wanted):
        plain = self.expected(None)
        for name in kinds if wanted is None else wanted:
            effects = {}
            for strength in (2**doublings for doublings in range(7)):
                effects[strength] = self._write(name, strength, kinds[name], plain)
                if effects[strength] > WANTED_EFFECT[self.dtype]:
                    break
            else:
                # Some layers' effect levels off, or falls again.
                self._write(name, max(effects, key=effects.get), kinds[name], plain)

    def _write(self, name, strength, arguments, plain):
        self.references[name] = write_adapter(self.references[None], self.root / name, strength, **arguments)
        self._effects[name] = largest_difference(self.expected(name), plain)
        return self._effects[name]

    def server(self, folder=None, **options):
        return Server(folder or self.root / "base", **{"dtype": self.dtype} | self.options | options)

    def run(self, degree=None, **options):
        """{adapter: outcome}, from files or from chunks for that tensor degree."""
        chunks = self.root / f"chunks-{degree}" if degree else None
        if chunks:
            flags = ["--tensor-parallel-degree", degree, "--dtype", self.dtype, "--overwrite"]
            flags += ["--images"] * ("images" in self.options)
            if (sharding := Command("shard", self.root / "base", chunks, *flags)).wait():
                return {None: _ending(sharding)}
        server = self.server(chunks, **options)
        if not server.starts():
            return {None: _ending(server)}
        with server:
            return self.judge(server)

    def judge(self, server):
        """Registers every adapter, and asks all that are accepted, and the base, at once."""
        outcomes = {}
        for name in filter(None, self.references):
            reply = server.call("POST", "/adapters", params={"name": name, "src": self.root / name})
            if not reply.ok:
                verdict = "refused" if reply.status_code == 424 else "crashed"
                outcomes[name] = Outcome(verdict, reply.json()["error"].removeprefix(f"{self.root / name}: "))
        return outcomes | self.ask_all(server, but=outcomes)

    def ask_all(self, server, but=()):
        served = [name for name in self.references if name not in but]
        replies = together(lambda name: self.ask(server, name), served)
        return {name: self._compare(name, one) for name, one in zip(served, replies, strict=True)}

    def ask(self, server, name, ids=IDS):
        body = {"model": name, "prompt": ids, "max_tokens": DECODED, "temperature": 0, "ignore_eos": True}
        return server.post("/v1/completions", body | {"echo": True, "logprobs": 0, "return_token_ids": True})

    def read(self, reply):
        """The decoded tokens, and the log-probs of the prompt's tokens and then of those."""
        (choice,) = reply["choices"]
        return choice["token_ids"][-DECODED:], choice["logprobs"]["token_logprobs"][1:]

    def expected(self, name, decoded=()):
        return token_logprobs(self.references[name], [*IDS, *decoded])

    def _compare(self, name, reply):
        if not reply.ok:
            return Outcome("crashed", reply.text)
        decoded, scores = self.read(reply.json())
        difference, effect = largest_difference(scores, self.expected(name, decoded)), self._effects[name]
        detail = f"differs by {difference:.2g}, with an effect of {effect:.2g}"
        # In bfloat16 a strong adapter also magnifies the base's rounding.
        if not difference < max(TOLERANCE[self.dtype], effect / 5 * (self.dtype == "bfloat16")):
            return Outcome("wrong", detail)
        return Outcome("exact" if name is None or effect > LEAST_EFFECT[self.dtype] else "no effect", detail)


def _ending(command):
    """A command that stops with an error of lorahost's has refused. Any other ending is a crash."""
    if command.last_line.startswith("Error: "):
        return Outcome("refused", command.last_line.removeprefix("Error: "))
    return Outcome("crashed", command.output[-2000:])
