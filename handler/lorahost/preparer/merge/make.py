"""From a merge's parts to its prepared form: check, combine, write."""

from pathlib import Path

from lorahost.adapters.merge_job import MergeJob
from lorahost.adapters.prepared import Preparation, write_prepared
from lorahost.checkpoint.layout import Layout
from lorahost.errors import AdapterRefused
from lorahost.preparer.merge.lorax_strategies import merge_saved_matrices
from lorahost.preparer.merge.part import Part
from lorahost.preparer.merge.shared_state import check_features, shared_files, shared_rows
from lorahost.preparer.merge.weighted_sum import weighted_sum


def make_merge(job: MergeJob, layout: Layout, scratch: Path, *, max_size: int) -> Preparation:
    """Writes the merge into `scratch`. The server has judged each part, so all are for its base and task."""
    if (size := sum(prepared.size for prepared in job.parts)) > max_size:
        raise AdapterRefused(
            f"The parts take {size:,} bytes together, more than option.max_adapter_size={max_size} allows. "
            "Merge fewer adapters, or raise that option."
        )
    given = zip(job.parts, job.recipe.weights, job.scalings, strict=True)
    parts = [Part(number, *one) for number, one in enumerate(given, 1)]
    check_features(parts)
    rows, files = shared_rows(parts), shared_files(parts)
    if job.recipe.merge_strategy == "cat":
        tensors = weighted_sum(parts, job.max_rank)
    else:
        tensors = merge_saved_matrices(parts, job.recipe, layout)
    # A module with rows has nothing else.
    tensors |= rows
    if not all(tensor.isfinite().all() for own in tensors.values() for tensor in own.values()):
        raise AdapterRefused("Once weighted, the values are not finite in float32. Lower the weights.")
    summary = job.parts[0].summary
    prepared = write_prepared(
        scratch / "prepared.safetensors",
        tensors,
        base=layout.fingerprint,
        base_vocab_size=layout.vocab_size,
        vocab_size=summary.vocab_size,
        files=files,
        task=summary.task,
    )
    return Preparation(prepared, [], [])
