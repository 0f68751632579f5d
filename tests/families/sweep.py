"""`scripts/test-families`: every trial, two at a time, and the tables in docs/models.md."""

import importlib
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DOC = Path(__file__).parents[2] / "docs/models.md"
COLUMNS = {
    "text": {
        "all-linear": "all-linear", "Each layer alone": "only |routers|experts", "DoRA": "DoRA",
        "Embedding, head": "embedding|head|saved ", "Saved norms": "norm ",
    },
    "images": {
        "all-linear": "all-linear", "Tower": "tower", "Connector": "connector", "DoRA": "DoRA",
        "Saved norms": "norm ",
    },
}  # fmt: skip
# This is a real model, on which each further adapter takes a minute. Its heads do not divide by two.
_ALL_LINEAR_ONLY = "SmolVLM-256M-Instruct"


def try_family(table, family):
    """Its type, and its outcomes from files and from chunks."""
    from tests.families.images import ImageTrial
    from tests.families.trial import Trial

    warnings.simplefilter("ignore")
    is_real = family == _ALL_LINEAR_ONLY
    with tempfile.TemporaryDirectory() as root:
        kind = ImageTrial if table == "images" else Trial
        trial = kind.of(family, Path(root), ["all-linear"] if is_real else None)
        runs = {"files": trial.run(), "chunks": trial.run(degree=1 if is_real else 2)}
    for source, outcomes in runs.items():
        exact = sum(verdict == "exact" for verdict, _ in outcomes.values())
        print(f"{family} ({table}, {source}): {exact} of {len(outcomes)} exact", flush=True)
        for name, (verdict, detail) in outcomes.items():
            if verdict != "exact" or is_real:
                print(f"    {name or 'base'}: {verdict}: {detail}", flush=True)
    return trial.dtype, runs


def render(table, results):
    """A Markdown table, and a list of the reasons for its refusals."""
    header = ["Family", "Base", *COLUMNS[table]]
    lines, reasons = [_row(header), "|---" * len(header) + "|"], defaultdict(list)
    for family, (dtype, runs) in results.items():
        verdicts = defaultdict(set)
        for source, outcomes in runs.items():
            for name, (verdict, detail) in outcomes.items():
                verdicts[name].add(verdict)
                if verdict == "refused":
                    everywhere = all(own.get(name, own[None]) != "exact" for own in _verdicts(runs))
                    subject = f"{family}, {name or 'base'}{'' if everywhere else f' from {source}'}"
                    reasons[_reason(detail)].append(subject)
        base = _cell(verdicts.pop(None)) + ("" if dtype == "float32" else f" in {dtype}")
        groups = [
            [own for name, own in verdicts.items() if re.match(one, name)] for one in COLUMNS[table].values()
        ]
        lines.append(_row([family, base, *(_cells(group) for group in groups)]))
    listed = [f"- {'; '.join(dict.fromkeys(subjects))}: {reason}" for reason, subjects in reasons.items()]
    return "\n".join([*lines, "", "Refused:", "", *listed])


def _verdicts(runs):
    return [{name: outcome.verdict for name, outcome in outcomes.items()} for outcomes in runs.values()]


def _cell(verdicts):
    return next(iter(verdicts)) if len(verdicts) == 1 else "in part"


def _cells(group):
    if len(group) <= 1:
        return _cell(group[0]) if group else ""
    exact = group.count({"exact"})
    return "exact" if exact == len(group) else f"{exact} of {len(group)}"


def _reason(message):
    """The cause in a refusal, without the layer's name or the fix."""
    cause = re.split(r"\. [A-Z]|; train without", message.rpartition("would go unused: ")[2])[0]
    return re.sub(r"(the base's )?\bmodel\.[\w.]+\w", "that layer", cause).rstrip(".") + "."


def _row(cells):
    return f"| {' | '.join(cells)} |"


def main(names):
    # The tests' environment: dummy keys, no telemetry, one thread.
    importlib.import_module("tests.conftest")
    from tests.families.configs import FAMILIES
    from tests.families.images import IMAGE_FAMILIES

    # The slowest first, so that both cores are busy to the end.
    jobs = [*(("images", one) for one in reversed(IMAGE_FAMILIES)), *(("text", one) for one in FAMILIES)]
    if unknown := set(names) - {family for _, family in jobs}:
        sys.exit(f"No family is named {unknown.pop()!r}. tests/families/configs.py lists them.")
    jobs = [job for job in jobs if not names or job[1] in names]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(jobs, pool.map(try_family, *zip(*jobs, strict=True)), strict=True))
    faults = [
        family
        for (_, family), (_, runs) in results.items()
        if any({*own.values()} - {"exact", "refused"} for own in _verdicts(runs))
    ]
    for table, families in () if names else (("text", FAMILIES), ("images", IMAGE_FAMILIES)):
        before, start, rest = DOC.read_text().partition(f"<!-- {table} -->\n")
        written = render(table, {family: results[table, family] for family in families})
        DOC.write_text(f"{before}{start}{written}\n{rest[rest.index('<!-- end -->') :]}")
    if faults:
        sys.exit(f"Neither exact nor refused: {', '.join(faults)}")


if __name__ == "__main__":
    main(sys.argv[1:])
