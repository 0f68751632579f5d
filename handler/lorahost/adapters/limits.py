"""What one server can run, and the verdict on a prepared adapter against it."""

from dataclasses import dataclass

from lorahost.adapter_features import FEATURES
from lorahost.adapters.prepared import CODE_FILE, PreparedAdapter
from lorahost.adapters.reservation import (
    RANK_OPTIONS,
    Reservation,
    engine_rank,
    is_targeted,
    ranks_needed,
    rows_needed,
)
from lorahost.checkpoint.layout import FUSED, Layout
from lorahost.errors import AdapterRefused
from lorahost.settings import Settings
from lorahost.settings.schema import LARGEST_RANK
from lorahost.tasks import Task

_LARGEST_VALUE = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
_BERTS_FUSED = (".self.query", ".self.key", ".self.value")
SHARED_INPUT = "vLLM gives it one input with other projections, so remove it from `feedforward_modules`"


@dataclass(frozen=True)
class AdapterLimits:
    """What one server can run: its base, its buffers, its type, and the layers that it cannot adapt."""

    layout: Layout
    reserved: Reservation
    dtype: str
    trust_code: bool
    # `module` or `module:part` -> why no adapter may change it here.
    unsupported: dict[str, str]
    # None where it is not known, as before a deployment.
    task: Task | None = None

    def check(self, adapter: PreparedAdapter) -> None:
        """Raises the adapter's refusal, unless this server can run it."""
        summary = adapter.summary
        if self.task and summary.task is not self.task:
            raise AdapterRefused(
                f"It was prepared for option.task={summary.task}, and this server's task is {self.task}. "
                "Serve it on a server with that option, and give each task a registry of its own."
            )
        if summary.base != self.layout.fingerprint:
            raise AdapterRefused("It was prepared for another base model. Update it from its source.")
        if summary.rank > LARGEST_RANK:
            raise AdapterRefused(
                f"Its rank is {summary.rank}, and option.max_lora_rank cannot exceed {LARGEST_RANK}. "
                "Reduce the rank, or merge the adapter into the base."
            )
        if summary.rank > self.reserved.rank:
            raise AdapterRefused(
                f"It needs rank {summary.rank} and this server allows {self.reserved.rank}. "
                f"Set option.max_lora_rank={engine_rank(summary.rank)} and restart."
            )
        header = adapter.header()
        for kind, rank in ranks_needed([header], self.layout).items():
            if rank > (allowed := self.reserved.optional_ranks[kind]):
                layers = "experts" if kind == "experts" else "embedding or head"
                raise AdapterRefused(
                    f"It needs rank {rank} on the {layers}, and this server allows {allowed} there. Set "
                    f"option.{RANK_OPTIONS[kind]}={engine_rank(rank)} and restart; if memory is short, "
                    "also lower option.max_loras."
                )
        if missing := [name for name in summary.features if name not in self.reserved.features]:
            line = ",".join(name for name in FEATURES if name in self.reserved.features or name in missing)
            uses = " and ".join(FEATURES[name].effect for name in missing)
            raise AdapterRefused(
                f"It {uses}, which is off here. Set option.adapter_features={line} and restart."
            )
        if (rows := rows_needed(adapter, self.layout)) > self.reserved.token_rows:
            raise AdapterRefused(
                f"It adds or retrains {rows} tokens and this server allows {self.reserved.token_rows}. "
                f"Set option.max_added_tokens={rows} and restart."
            )
        if summary.peak > _LARGEST_VALUE[self.dtype]:
            raise AdapterRefused(
                f"{summary.peak_tensor} holds {summary.peak:.3g} once scaled, which overflows {self.dtype}. "
                "Serve with option.dtype=bfloat16, or retrain the adapter."
            )
        if CODE_FILE in adapter.files and not self.trust_code:
            raise AdapterRefused(
                f"It contains {CODE_FILE}, which would run as code on this server. Remove that file, or set "
                "option.trust_adapter_code=true."
            )
        for key in sorted(header.tensors):
            module = key.partition(":")[0]
            if reason := self.unsupported.get(module) or self.unsupported.get(key):
                raise AdapterRefused(f"Its tensors for {module} would go unused: {reason}.")


def unsupported_by_settings(settings: Settings, layout: Layout) -> dict[str, str]:
    """The entries of `AdapterLimits.unsupported` that are known without an engine."""
    unsupported = {}
    for name, module in layout.modules.items():
        if not (module.is_text or settings.takes_images):
            continue
        suffix = name.rpartition(".")[2]
        if any(suffix in members for members in FUSED.values()) or name.endswith(_BERTS_FUSED):
            unsupported[f"{name}:input_scale"] = SHARED_INPUT
        if module.kind != "norm" and not is_targeted(name, settings.lora_target_modules):
            unsupported[name] = f"add {suffix} to option.lora_target_modules, or remove that option"
    return unsupported
