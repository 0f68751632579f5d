"""Throughput, the cost of a streamed token and start-up, beside stock vLLM at the same settings."""

import json
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.material import write_lora
from benchmarks.overhead import cpu_milliseconds
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock, empty_caches
from benchmarks.traffic import send
from tests.gpu_path import KERNEL_LOG, RIG
from tests.support.models import make_model


class Workload(NamedTuple):
    """A random Llama, as the machine may have no network, and the traffic that it gets."""

    shape: dict[str, int]
    adapters: int
    requests: int
    tokens_out: int
    rounds: int


_LAYERS = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 32_000}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
_ON_GPU = Workload(_LAYERS | _HEADS, adapters=8, requests=32, tokens_out=256, rounds=3)
_ON_RIG = Workload({"num_hidden_layers": 1}, adapters=2, requests=2, tokens_out=3, rounds=1)
_TOKENS_IN = 64


def run(report: Report, folder: Path, *, on_rig: bool) -> None:
    load = _ON_RIG if on_rig else _ON_GPU
    model = make_model(folder / "model", dtype=torch.bfloat16, initializer_range=0.02, **load.shape)
    _write_tokenizer(model)
    adapters = {f"a{seed}": write_lora(model, folder / f"a{seed}", 16, seed) for seed in range(load.adapters)}
    options: dict[str, object] = {"dtype": report.dtype, "max_loras": load.adapters, "max_lora_rank": 16}
    if backend := os.getenv("OPTION_ATTENTION_BACKEND"):
        options["attention_backend"] = backend
    if on_rig:
        options |= {"enforce_eager": True, "threads": 1, "launcher": [RIG], "max_num_batched_tokens": 256}
        options |= {"kv_cache_memory_bytes": 2**24}

    def server(kind: type[Server], disk: str, **own: object) -> Server:
        variables = empty_caches(folder / disk) | (
            {KERNEL_LOG: str(folder / f"{disk}.kernels")} if on_rig else {}
        )
        return kind(model, adapters, variables=variables, **options | own)

    size = (model / "model.safetensors").stat().st_size / 2e6
    report.say(f"### speed: a random Llama of {size:,.0f}M parameters, with {load.adapters} LoRAs of rank 16")
    shared = {"compile_cache": folder / "compile-cache"}
    with server(Lorahost, "ours", **shared) as ours:
        ours_cold = ours.seconds_to_first_token("a0")
        ours.wait_for_log("Saved the compile cache")
        with server(Stock, "stock") as stock:
            _compare_starts(report, "Nothing compiled", ours_cold, stock.seconds_to_first_token("a0"))
            _compare(report, ours, stock, load)
            if on_rig:
                _compare_kernels(
                    report, _kernels(ours, folder / "ours.kernels"), _kernels(stock, folder / "stock.kernels")
                )
    with server(Lorahost, "empty", **shared) as ours:
        restored = ours.seconds_to_first_token("a0")
    with server(Stock, "stock") as stock:
        title = "lorahost on an empty disk with option.compile_cache; stock restarted on its own disk"
        _compare_starts(report, title, restored, stock.seconds_to_first_token("a0"))


def _write_tokenizer(model: Path) -> None:
    """With a word for every id, so that each streamed token has text."""
    size = transformers.AutoConfig.from_pretrained(model).vocab_size
    core = Tokenizer(models.WordLevel({f"word{number}": number for number in range(size)}, "word0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(model)


def _compare_starts(report: Report, title: str, ours: float, stock: float) -> None:
    row = (title, spread([ours]), spread([stock]), ratio([ours], [stock]))
    report.table(["Seconds to the first token", "lorahost", "Stock vLLM", "lorahost / stock"], [row])


def _compare(report: Report, ours: Server, stock: Server, load: Workload) -> None:
    def tokens_a_second(server: Server, names: list[str]) -> float:
        return send(server, names, _TOKENS_IN, load.tokens_out, load.requests).rate

    mixed = [*ours.adapters] * (load.requests // load.adapters)
    measures = {
        "Tokens/s, base": partial(tokens_a_second, names=[BASE] * load.requests),
        "Tokens/s, all adapters mixed": partial(tokens_a_second, names=mixed),
        "The HTTP process's CPU ms a streamed token": partial(
            cpu_milliseconds, names=mixed, tokens=load.tokens_out
        ),
    }
    rows = []
    for title, measure in measures.items():
        trials = {"lorahost": partial(measure, ours), "stock": partial(measure, stock)}
        # The first round compiles kernels for these shapes.
        own, peer = (
            values[-load.rounds :]
            for values in report.in_turns(trials, load.rounds + (load.rounds > 1)).values()
        )
        rows.append((title, spread(own, 2), spread(peer, 2), ratio(own, peer)))
    heading = f"{load.requests} requests at once, {_TOKENS_IN} tokens in and {load.tokens_out} out"
    report.table([heading, "lorahost", "Stock vLLM", "lorahost / stock"], rows)


def _kernels(server: Server, log: Path) -> Counter[str]:
    """The launches of a request for an adapter that is in its slot."""
    log.unlink()
    send(server, ["a0"], _TOKENS_IN, 3)
    return Counter(name for step in log.read_text().splitlines() for name in json.loads(step))


def _compare_kernels(report: Report, ours: Counter[str], stock: Counter[str]) -> None:
    rows = [(name, ours[name], stock[name]) for name in sorted(ours | stock) if ours[name] != stock[name]]
    heading = ["Kernels for a prompt and two decoding steps", "lorahost", "Stock vLLM"]
    report.table(heading, [("all", ours.total(), stock.total()), *rows])
