"""A batch of 16 over 2 adapters of each kind, beside the same with plain LoRAs and no feature reserved."""

import re
from functools import partial
from pathlib import Path

import peft

from benchmarks.material import made, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost
from benchmarks.traffic import rates, send
from tests.support.zoo_peft import make_adapter, make_lora


def _ia3(base: Path, out: Path, seed: int) -> Path:
    config = peft.IA3Config(
        target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
    )
    return make_adapter(base, out, config, seed=seed)


_KINDS = {
    "plain": make_lora,
    "dora": partial(make_lora, use_dora=True),
    "ia3": _ia3,
    "bias": partial(make_lora, lora_bias=True),
    "norms": partial(make_lora, modules_to_save=["input_layernorm", "post_attention_layernorm", "norm"]),
    "tokens": partial(make_lora, trainable_token_indices=list(range(20, 36))),
    "vocabulary": partial(make_lora, modules_to_save=["embed_tokens", "lm_head"]),
}


def _adapters(model: Path) -> dict[str, Path]:
    return {
        f"{kind}{seed}": made(f"smollm-adapters/{kind}{seed}", partial(make, model, seed=seed))
        for kind, make in _KINDS.items()
        for seed in range(2)
    }


def run(report: Report) -> None:
    model = smollm()
    adapters = _adapters(model)
    options = {"dtype": report.dtype, "max_loras": 2, "max_lora_rank": 16, "max_cpu_loras": len(adapters)}
    plain = {name: adapters[name] for name in ("plain0", "plain1")}
    with (
        Lorahost(model, plain, **options) as bare,
        Lorahost(model, adapters, adapter_features="all", max_vocabulary_adapters=2, **options) as full,
    ):
        trials = {"plain, no feature reserved": partial(send, bare, [*plain] * 8)}
        trials |= {kind: partial(send, full, [f"{kind}0", f"{kind}1"] * 8) for kind in _KINDS}
        for warm_up in trials.values():
            warm_up(8, 2)
        timings = report.in_turns(trials, 5)
        reserved = {name: size for size, name in re.findall(r"([\d.]+) MiB .* feature (\w+)", full.log())}
    usual = rates(timings["plain, no feature reserved"])
    report.table(
        [f"Kind, {report.dtype}", "Tokens/s", "Over plain", "MiB reserved"],
        [
            (kind, spread(rates(own)), ratio(rates(own), usual), reserved.get(kind, ""))
            for kind, own in timings.items()
        ],
    )
