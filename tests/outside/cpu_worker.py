"""vLLM's CPU worker, with plain torch in place of its C++ kernels. These are private to vLLM 0.35."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

torch.compiler.set_stance("force_eager")
torch.ops._C.init_cpu_memory_env = lambda nodes: None


class Worker(CPUWorker):
    pass


def kernel(function):
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Each row of the batch, with its request and the range of its tokens."""
    starts = starts.tolist()
    return [(row, request, starts[row], starts[row + 1]) for row, request in enumerate(requests.tolist())]


@kernel
def gather_block_table_cpu(table, out, requests, counts, _):
    for row, request in enumerate(requests.tolist()):
        out[row, : counts[request]] = table[request, : counts[request]]


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, _, padding):
    slots.fill_(padding)
    for _, request, start, end in spans(requests, starts):
        places = positions[start:end]
        slots[start:end] = table[request, places // block].long() * block + places % block


@kernel
def prepare_prefill_inputs_cpu(inputs, _, requests, starts, tokens, prompt_lengths, computed):
    for _, request, start, end in spans(requests, starts):
        if (done := int(computed[request])) < prompt_lengths[request]:
            inputs[start:end] = tokens[request, done : done + end - start]


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    following = torch.zeros(count, dtype=torch.long)
    for _, request, start, end in spans(requests, starts):
        first = int(computed[request]) + 1
        following[start:end] = tokens[request, first : first + end - start]
    return following


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in spans(requests, starts):
        done = int(computed[request])
        positions[start:end], lengths[row] = torch.arange(done, done + end - start), done + end - start


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prompt_lengths, *_):
    for row, request, _, end in spans(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            inputs[end - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(requests, computed, last, counts, sampled, sampled_counts, _, starts, tokens, lengths):
    for row, request, start, end in spans(requests, starts):
        if sampled_counts[row]:
            last[request] = tokens[request, int(lengths[request])] = token = int(sampled[row, 0])
            lengths[request] += 1
            if counts is not None:
                counts[request, token] += 1
        computed[request] += end - start


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divide, *_):
    tokens = []
    for row, request, position in zip(logits.float(), requests.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[request]):
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), position)) % 2**63)
            noise = -(-torch.rand(len(row), generator=generator).log()).log()
            row = (row / temperature if divide else row) + noise
        tokens.append(row.argmax())
    return torch.stack(tokens)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    key_cache[slots // block, :, slots % block] = keys[: len(slots)]
    value_cache[slots // block, :, slots % block] = values[: len(slots)]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts, block = query_start_loc.tolist(), key_cache.shape[2]
    for row, length in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        start, end, blocks = starts[row], starts[row + 1], block_table[row, : -(-length // block)]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for cache in (key_cache, value_cache)
        )
        sees = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)[None].float()
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, sees, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
