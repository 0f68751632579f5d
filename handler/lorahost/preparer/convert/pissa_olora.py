"""PiSSA and OLoRA train against the base minus their initial pair. So that pair is subtracted here."""

import torch
from torch import Tensor

from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter
from lorahost.preparer.convert.saved_copies import base_parameter

_NAMES = {"pissa": "PiSSA", "olora": "OLoRA"}
_CONVERT = "save_pretrained(..., path_initial_model_for_weight_conversion=...)"


def subtract_initial_pairs(parsed: ParsedAdapter, base: BaseCheckpoint) -> None:
    for name, layer in parsed.layers.items():
        # A saved copy of the weight is the residual already.
        if not layer.initialisation or not layer.pair or layer.weight is not None:
            continue
        method, (a, b), module = _NAMES[layer.initialisation], layer.pair, layer.ref.module
        is_tied = module.kind == "head" and base.layout.tied
        if (
            name not in base.layout.modules
            or is_tied
            or len(b) != module.shape[0]
            or len(a) > min(module.shape)
        ):
            raise AdapterRefused(
                f"{method} decomposed {safe_repr(layer.path)}, and this base has no matrix of its own that "
                f"gives the same parts. Save the adapter as a plain LoRA with {_CONVERT}."
            )
        purpose = f"Unless it is saved with {_CONVERT}, {method} needs"
        weight = base_parameter(base, name, "weight", purpose).float()
        if layer.initialisation == "pissa":
            initial_a, initial_b = _principal_pair(weight, len(a))
        else:
            # The first r columns of Q depend on the first r columns of the matrix alone.
            basis = torch.linalg.qr(weight[:, : len(a)]).Q
            initial_a, initial_b = basis.T @ weight, basis * layer.scaling
        layer.pair = (torch.cat([a.float(), initial_a]), torch.cat([b.float(), -initial_b], 1))
        parsed.note_conversion(f"{method}, to a LoRA of twice the rank against the untouched base")


def _principal_pair(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The truncated SVD, from the smaller Gram matrix: much quicker than the whole SVD."""
    if weight.shape[0] > weight.shape[1]:
        a, b = _principal_pair(weight.T, rank)
        return b.T, a.T
    wide = weight.double()
    basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:]
    return (basis.T @ wide).float(), basis.float()
