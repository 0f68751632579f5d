"""Runs our layers as a GPU does, over one of vLLM's own Punica wrappers, and prints log-probs as JSON.

A process of its own, as Triton's interpreter must be chosen before vLLM is imported.
"""

import json
import sys
import tempfile
from types import SimpleNamespace

import torch


def use_tritons_interpreter():
    import triton
    import triton.language
    import vllm.triton_utils

    vars(vllm.triton_utils).update(HAS_TRITON=True, triton=triton, tl=triton.language)
    from vllm.lora.ops.triton_ops import lora_shrink_op

    # The interpreter runs a kernel's programs one by one, and vLLM's tuning would make 64 times as many.
    tuned = lora_shrink_op.get_lora_op_configs
    lora_shrink_op.get_lora_op_configs = lambda *shape, **named: tuned(*shape, **named) | {"split_k": 1}


def load(base, dtype, wrapper, slots):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.cpu_model_runner import _set_torch_accelerator_to_noop

    from lorahost.adapter_features import Feature
    from lorahost.engine.vllm_config import create_config
    from lorahost.engine.worker.lora import slot_manager

    buffers = {"version": "test", "vocab_size": 320}
    buffers |= {"features": list(Feature), "token_rows": 8, "vocabulary_slots": 1}
    values = {"model": base, "dtype": dtype, "enforce_eager": True, "max_model_len": 256}
    values |= {"enable_lora": True, "max_loras": slots, "max_lora_rank": 16}
    config = create_config(values | {"additional_config": {"lorahost": buffers}})
    _set_torch_accelerator_to_noop()
    slot_manager.make_punica = lambda _, device: wrapper(
        256, max_batches=256, device=device, lora_config=config.lora_config
    )
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = get_model(vllm_config=config)
        return config, model, slot_manager.SlotManager(model, config, torch.device("cpu"))


def attend_without_a_cache(model, length):
    def forward(*projected):
        q, k, v = (x.float().view(-1, length, x.shape[-1] // 64, 64).transpose(1, 2) for x in projected)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return attended.transpose(1, 2).reshape(projected[0].shape).to(projected[0].dtype)

    for layer in model.model.layers:
        layer.self_attn.attn.forward = forward


def main(base, kernels, ids, batches):
    if kernels == "triton":
        use_tritons_interpreter()
        from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU as wrapper
    else:
        from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU as wrapper
    from vllm.forward_context import set_forward_context
    from vllm.lora.layers import LoRAMapping

    # vLLM's CPU wrapper gives base requests the last slot, so there one must stay empty.
    dtype, slots = ("float16", 3) if kernels == "triton" else ("float32", 16)
    config, model, manager = load(base, dtype, wrapper, slots)
    attend_without_a_cache(model, len(ids))
    # One graph must serve every batch, whatever its slots hold by then.
    torch._dynamo.config.error_on_recompile = True

    @torch.compile(fullgraph=True, backend="aot_eager")
    def logits(tokens, positions):
        return model.compute_logits(model(tokens, positions))

    numbers, found = {None: 0}, []
    for batch in batches:
        per_token = [numbers.setdefault(path, len(numbers)) for path in batch for _ in ids]
        requests = [SimpleNamespace(lora_int_id=numbers[path], lora_path=path) for path in batch if path]
        manager.set_active_adapters(requests, LoRAMapping(per_token, per_token))
        with torch.no_grad(), set_forward_context(None, config):
            scores = logits(torch.tensor(ids * len(batch)), torch.arange(len(ids)).repeat(len(batch)))
        scores = scores.float().log_softmax(-1).view(len(batch), len(ids), -1)
        found.append(scores[:, range(len(ids) - 1), ids[1:]].tolist())
    print(json.dumps(found))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
