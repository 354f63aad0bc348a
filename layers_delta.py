"""The gated delta rule in chunks, for training where fla cannot: it is absent, or refuses an older Triton on Hopper.

Transformers' own fallback inverts each chunk's matrix a row at a time, and does all its products chunk by chunk.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """From a zero state, in fp32. Inputs are [rows, tokens, heads, ...], with queries and keys not yet normalised."""
    rows, tokens, heads, _ = value.shape

    def chunked(x: Tensor) -> Tensor:  # to [chunks, rows * heads, CHUNK, ...]
        x = F.pad(x, (0, 0, 0, 0, 0, -tokens % CHUNK)).unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)
        return x.repeat_interleave(heads // x.shape[2], dim=2).flatten(1, 2).float()

    with torch.autocast(value.device.type, enabled=False):
        q, k = (
            chunked(F.rms_norm(x.float(), x.shape[-1:], eps=1e-6 / x.shape[-1])) * x.shape[-1] ** -0.5
            for x in (query, key)
        )
        v, beta, faded = chunked(value), chunked(beta[..., None]), chunked(log_decay[..., None]).cumsum(-2)
        between = (faded - faded.mT).tril().exp().tril()  # the decay from each token to each later one
        identity = torch.eye(CHUNK, device=v.device)
        solver = torch.linalg.solve_triangular(k @ k.mT * (beta * between), identity, upper=False, unitriangular=True)
        solver = solver * beta.mT
        writes, reads = solver @ v, (solver * faded.exp().mT) @ k
        carried, kept = (k * (faded[..., -1:, :] - faded).exp()).mT, faded[..., -1:, :].exp()

        states, updates = [v.new_zeros(rows * heads, k.shape[-1], v.shape[-1])], []
        for write, read, carry, keep in zip(writes, reads, carried, kept, strict=True):
            updates.append(torch.baddbmm(write, read, states[-1], alpha=-1))
            states.append(torch.baddbmm(states[-1] * keep, carry, updates[-1]))
        out = (q * faded.exp()) @ torch.stack(states[:-1]) + (q @ k.mT * between) @ torch.stack(updates)
        out = (out * k.shape[-1] ** -0.5).to(value.dtype)
    return out.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens]
