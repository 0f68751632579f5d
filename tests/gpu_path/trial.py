"""A trial in float16, of kinds from the zoo, on a GPU or on the rig."""

from tests.families.trial import IDS, Outcome, Trial
from tests.support.commands import on_rig
from tests.support.models import largest_difference, load_model, token_logprobs
from tests.support.zoo import SOUND, load_peft


def gpu_options(**options):
    """Options for one of several servers that share a GPU. The rig compiles only where it is told to."""
    shared = {"kv_cache_memory_bytes": 2**24, "gpu_memory_utilization": 0.02, "enable_lora": True}
    small = {"max_lora_rank": 16, "max_model_len": 256, "max_rolling_batch_size": 16}
    return shared | small | {"max_num_batched_tokens": 256, "enforce_eager": on_rig()} | options


class ZooTrial(Trial):
    """Each request also holds the tokens that its adapter adds or retrains."""

    options = {}  # noqa: RUF012

    def __init__(self, root, base, kinds, **arguments):
        super().__init__(root, "float16", {None: load_model(base)})
        self._ids, plain = {None: IDS}, token_logprobs(self.references[None], IDS)
        for kind in kinds:
            case = SOUND[kind](base, root / kind, **arguments)
            self.references[kind], self._ids[kind] = load_peft(base, case.reference), [*IDS, *case.extra_ids]
            self._effects[kind] = largest_difference(self.expected(kind)[: len(plain)], plain)

    def ask(self, server, name):
        return super().ask(server, name, self._ids[name])

    def expected(self, name, decoded=()):
        return token_logprobs(self.references[name], [*self._ids[name], *decoded])


def holds(condition, detail):
    return Outcome("exact" if condition else "wrong", detail)
