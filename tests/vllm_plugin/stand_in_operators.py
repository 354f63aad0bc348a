"""PyTorch in place of the operators that vLLM compiles for a CPU, as far as greedy decoding needs them.

`rows` maps each request of a batch to its row in vLLM's tables, and `starts` gives where its tokens begin.
"""

import torch
import torch.nn.functional as F

OPERATORS = []


def operator(function):
    OPERATORS.append(function)
    return function


def requests(rows, starts, done=None):
    """Each request's row, its slice of the batch, and the positions of those tokens if `done` have gone before."""
    for row, start, end in zip(rows.tolist(), starts.tolist(), starts[1:].tolist(), strict=False):
        yield row, slice(start, end), None if done is None else torch.arange(end - start) + done[row]


@operator
def init_cpu_memory_env(*unused):
    """Memory stays where the system puts it."""


@operator
def get_scheduler_metadata(*unused):
    """Our attention needs no plan."""


@operator
def gather_block_table_cpu(table, output, rows, counts, padded):
    for index, row in enumerate(rows.tolist()):
        output[index, : counts[row]] = table[row, : counts[row]]


@operator
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, nowhere):
    slots.fill_(nowhere)
    for row, own, _ in requests(rows, starts) if enabled else ():
        slots[own] = table[row, positions[own] // size].long() * size + positions[own] % size


@operator
def prepare_prefill_inputs_cpu(ids, upcoming, rows, starts, tokens, prompt_lengths, done):
    for row, own, positions in requests(rows, starts, done):
        if done[row] < prompt_lengths[row]:
            ids[own] = tokens[row, positions]


@operator
def prepare_pos_seq_lens_cpu(rows, starts, done, all_positions, lengths):
    lengths.zero_()
    for index, (_, own, positions) in enumerate(requests(rows, starts, done)):
        all_positions[own], lengths[index] = positions, positions[-1] + 1


@operator
def prepare_mrope_positions_cpu(axes, of_prompts, shifts, rows, starts, prompt_lengths, done):
    for row, own, positions in requests(rows, starts, done):
        in_prompt = done[row] < prompt_lengths[row]
        axes[:, own] = (
            of_prompts.unflatten(0, (-1, len(axes)))[row, :, positions] if in_prompt else positions + shifts[row]
        )


@operator
def combine_sampled_and_draft_tokens_cpu(ids, rows, sampled, starts, lengths, prompt_lengths, *drafts):
    for index, (row, own, _) in enumerate(requests(rows, starts)):
        if lengths[index] > prompt_lengths[row]:
            ids[own.stop - 1] = sampled[row]
    return starts[1 : len(rows) + 1].long() - 1


@operator
def gumbel_sample_cpu(logits, rows, temperatures, *unused):
    assert not temperatures[rows].any(), "the stand-ins only decode greedily"
    return logits.argmax(-1)


@operator
def post_update_cpu(rows, done, last, counts, sampled, accepted, rejected, starts, tokens, lengths):
    for index, (row, own, _) in enumerate(requests(rows, starts)):
        if accepted[index]:
            last[row] = tokens[row, lengths[row]] = sampled[index, 0]
            lengths[row] += 1
        done[row] += own.stop - own.start - rejected[index]


@operator
def get_prompt_logprobs_token_ids_cpu(count, starts, rows, done, tokens):
    return torch.cat([tokens[row, positions + 1] for row, _, positions in requests(rows, starts, done)]).long()


@operator
def prepack_moe_weight(weight, packed, isa):
    packed.copy_(weight)


@operator
def cpu_fused_moe(output, x, up, down, up_bias, down_bias, weights, chosen, weigh_input, activation, isa):
    assert (up_bias, down_bias, weigh_input) == (None, None, False)
    limit = {"silu": torch.inf, "swiglustep": 7.0}[activation]
    gate, value = torch.einsum("td,tkfd->tkf", x, up[chosen]).chunk(2, dim=-1)
    hidden = F.silu(gate).clamp_max(limit) * value.clamp(-limit, limit)
    output.copy_(torch.einsum("tkf,tkdf,tk->td", hidden, down[chosen], weights.to(x)))
