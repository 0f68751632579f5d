"""Runs benchmarks, prints their tables, and keeps them in build/benchmarks/results."""

import argparse
import importlib

from benchmarks.report import Report
from tests.support.environment import isolate

BENCHMARKS = {
    "llama_cpp": "one stream and 16, beside llama.cpp, which it builds the first time",
    "throughput": "8 adapters in a batch of 16, beside stock vLLM and PEFT",
    "workloads": "popularity, ranks, long prompts and long outputs",
    "features": "the cost of DoRA and each other adapter feature",
    "embeddings": "8 adapters on all-MiniLM-L6-v2, beside stock vLLM and sentence-transformers",
    "threads": "threads and allocator on the CPU",
    "overhead": "the HTTP layer's own cost",
    "scrape": "the time of /metrics, beside stock vLLM",
    "probes": "the slowest health probe while one caller asks for much",
    "fairness": "a light tenant beside a flood, and weighted shares, beside stock vLLM",
    "loading": "2 GiB of weights from S3 and from disk, and peak memory",
    "startup": "from process start to the first adapter token",
    "compile_cache": "a compiled start on an empty disk, with and without option.compile_cache",
    "scale": "throughput with 10,000 adapters in a store",
    "store": "start-up with that store, and with an empty one",
    "registry": "changes, listing, start-up and memory at 1,000 and at 1,000,000 names",
    "long_tail": "Zipf traffic over 1,000,000 names, and cold and warm first tokens",
    "fleet": "three replicas behind HAProxy: cold loads, balance and a rolling restart",
    "nodes": "a cold load across two nodes, beside a stream; needs root",
    "batch": "`lorahost batch` on lines in random order and sorted, and its memory",
    "cold": "what a cold adapter adds to its first token, beside release 0.1.0 and stock vLLM",
    "cycles": "memory and disk over 2,000 registrations",
    "growth": "time and memory at ten times the usual size",
    "soak": "20 minutes of traffic, rollouts and faults, with every answer checked",
}


def main() -> None:
    listing = "\n".join(f"  {name:15}{meaning}" for name, meaning in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all, which takes hours")
    parser.add_argument("--rounds", type=int, help="how often each server is measured")
    parser.add_argument("--dtype", default="bfloat16", help="default bfloat16")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {unknown.pop()}")
    isolate(VLLM_LOGGING_LEVEL="ERROR")
    for name in options.names or BENCHMARKS:
        report = Report(name, options.dtype, options.rounds)
        importlib.import_module(f"benchmarks.{name}").run(report)


if __name__ == "__main__":
    main()
