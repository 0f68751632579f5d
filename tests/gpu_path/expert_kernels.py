"""The CUDA kernels around vLLM's Triton kernels for experts, written in torch for the rig."""

import torch


def sort_by_expert(experts, wanted, block, places, block_experts):
    """Lists the wanted (token, choice) pairs by expert, padded to whole blocks. Returns the length."""
    places.fill_(experts.numel())
    block_experts.fill_(-1)
    end = 0
    for expert in experts[wanted].unique().tolist():
        (own,) = torch.where(((experts == expert) & wanted).flatten())
        blocks = -(-len(own) // block)
        places[end : end + len(own)] = own
        block_experts[end // block : end // block + blocks] = expert
        end += blocks * block
    return end


def moe_align_block_size(experts, _count, block, places, block_experts, length, *_):
    length.fill_(sort_by_expert(experts, experts >= 0, block, places, block_experts))


def moe_lora_align_block_size(experts, token_slots, _count, block, slots, _tokens, _blocks, *outputs):
    places, block_experts, lengths, enabled, active, *_ = outputs
    for slot in active[active >= 0].tolist():
        if enabled[slot]:
            wanted = (token_slots[: len(experts), None] == slot) & (experts >= 0)
            own = places.view(slots, -1)[slot], block_experts.view(slots, -1)[slot]
            lengths[slot] = sort_by_expert(experts, wanted, block, *own)


def moe_sum(by_choice, total, *_):
    torch.sum(by_choice, 1, out=total)


def topk_softmax(weights, experts, _places, scores, renormalize=False, *_, **__):
    chosen = scores.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, keepdim=True) if renormalize else chosen.values)
    experts.copy_(chosen.indices)


KERNELS = (moe_align_block_size, moe_lora_align_block_size, moe_sum, topk_softmax)
