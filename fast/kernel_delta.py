# mypy: allow-untyped-defs
"""Gated DeltaNet: its convolution, the delta rule in chunks, and one step of decoding.

In a chunk that starts from the state S, with G the running sum of the log decay:

    D = exp(G_i - G_j) for j <= i        T = inverse(I + strictly lower part of (beta_i k_i.k_j D))
    N = T (beta (v - exp(G) k S))        out = exp(G) q S + (q k' * D) N
    next S = exp(G_last) S + (exp(G_last - G) k)' N

Axes: B rows, H value heads (several may share a key head), n chunks, C tokens in a chunk.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_launch import launch, rehearsed, tl, triton
from .kernel_rows import activate, rms_norm

CHUNK = 64


@triton.jit(do_not_specialize=["tokens"])
def _convolve_kernel(x, weight, grad, out, tokens, JOB: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    time, channels = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 256 + tl.arange(0, 256)
    at, real = (tl.program_id(2).to(tl.int64) * tokens + time) * WIDTH + channels, channels < WIDTH
    total = tl.zeros([16, 256], tl.float32)
    for tap in tl.static_range(TAPS):
        shift = TAPS - 1 - tap if JOB == "reversed" else tap + 1 - TAPS
        values = tl.load(x + at + shift * WIDTH, real & (time + shift >= 0) & (time + shift < tokens), 0).to(tl.float32)
        total += values * tl.load(weight + channels * TAPS + tap, real).to(tl.float32)
    activated, slope = activate(total, "silu")
    if JOB == "slope":
        total = slope * tl.load(grad + at, real & (time < tokens))
    tl.store(out + at, activated if JOB == "forward" else total, real & (time < tokens))


def _convolved(job: str, x: Tensor, weight: Tensor, grad: Tensor | None = None) -> Tensor:
    out, (rows, tokens, width) = torch.empty_like(x), x.shape
    launch(
        _convolve_kernel,
        (-(-tokens // 16), -(-width // 256), rows),
        x,
        weight,
        grad,
        out,
        tokens,
        job,
        width,
        weight.shape[2],
    )
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolved("forward", x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x, weight), weight_grad = ctx.saved_tensors, None
        grad = _convolved("slope", x, weight, grad.contiguous())
        if ctx.needs_input_grad[1]:
            lags = reversed(range(weight.shape[2]))
            taps = [(grad[:, lag:].float() * x[:, : max(0, x.shape[1] - lag)]).sum((0, 1)) for lag in lags]
            weight_grad = torch.stack(taps, dim=1)[:, None].to(weight.dtype)
        return _convolved("reversed", grad, weight), weight_grad


@rehearsed
def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """SiLU of a causal convolution of each channel of [B, tokens, channels] by its own [1, taps]."""
    return _Convolve.apply(x.contiguous(), weight)


@triton.jit
def _block(tensor, index, ROWS: tl.constexpr, WIDTH: tl.constexpr, columns):
    return tensor + (index * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + columns


@triton.jit
def _decays(G, C: tl.constexpr):
    return tl.exp(tl.where(tl.arange(0, C)[:, None] >= tl.arange(0, C), G[:, None] - G, -float("inf")))


@triton.jit
def _invert_kernel(Q, K, faded, betas, T, P, GROUP: tl.constexpr, C: tl.constexpr, DK: tl.constexpr):
    """T, and P = q k' * D, for one chunk."""
    head, tokens = tl.program_id(1).to(tl.int64), tl.arange(0, C)
    own, shared = head * tl.num_programs(0) + tl.program_id(0), head // GROUP * tl.num_programs(0) + tl.program_id(0)
    q, k = tl.load(_block(Q, shared, C, DK, tl.arange(0, DK))), tl.load(_block(K, shared, C, DK, tl.arange(0, DK)))
    decays = _decays(tl.load(faded + own * C + tokens), C)
    tl.store(_block(P, own, C, C, tokens), tl.dot(q, k.T) * decays)
    lower = tl.dot(k, k.T) * decays * tl.load(betas + own * C + tokens)[:, None]
    # Each round joins the inverses of pairs of diagonal blocks, whose size so doubles.
    inverse = (tokens[:, None] == tokens).to(tl.float32)
    for level in tl.static_range(6):
        corner = tl.where((tokens[:, None] >> level) ^ (tokens >> level) == 1, lower, 0)
        inverse -= corner if level == 0 else tl.dot(tl.dot(inverse, corner), inverse)
    tl.store(_block(T, own, C, C, tokens), inverse)


@triton.jit(do_not_specialize=["chunks"])
def _scan_kernel(
    Q, K, V, faded, betas, T, P, state, out, states, news, chunks, BACKWARD: tl.constexpr,
    GROUP: tl.constexpr, C: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Carries some columns of the state through the chunks. Backward: their gradient, and V is the output's."""
    head, columns, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.arange(0, C)
    memory = tl.load(_block(state, head, DK, DV, columns))
    for step in range(chunks):
        chunk = chunks - 1 - step if BACKWARD else step
        own, shared = head * chunks + chunk, head // GROUP * chunks + chunk
        q, k = tl.load(_block(Q, shared, C, DK, tl.arange(0, DK))), tl.load(_block(K, shared, C, DK, tl.arange(0, DK)))
        t = tl.load(_block(T, own, C, C, tokens))
        p = tl.load(_block(P, own, C, C, tokens))
        v = tl.load(_block(V, own, C, DV, columns))
        G, beta = tl.load(faded + own * C + tokens)[:, None], tl.load(betas + own * C + tokens)[:, None]
        last, low = tl.load(faded + own * C + C - 1), memory.to(k.dtype)
        if states is not None:
            tl.store(_block(states, own, DK, DV, columns), low)
        if BACKWARD:
            new = tl.dot(t.T, tl.dot(p.T, v, tl.exp(last - G) * tl.dot(k, low)).to(k.dtype))
            memory = tl.dot(q.T, (tl.exp(G) * v).to(k.dtype), tl.exp(last) * memory)
            memory = tl.dot(k.T, (-beta * tl.exp(G) * new).to(k.dtype), memory)
        else:
            new = tl.dot(t, (beta * (v - tl.exp(G) * tl.dot(k, low))).to(k.dtype))
            memory = tl.dot(k.T, (tl.exp(last - G) * new).to(k.dtype), tl.exp(last) * memory)
            tl.store(_block(out, own, C, DV, columns), tl.dot(p, new.to(k.dtype), tl.exp(G) * tl.dot(q, low)))
        if news is not None:
            tl.store(_block(news, own, C, DV, columns), new)
    tl.store(_block(state, head, DK, DV, columns), memory)


def _scan(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, out: Any, keep: bool) -> tuple[Any, Any]:
    """Updates the state, which comes last, in place. With `keep`, returns it at each chunk, and N or its like."""
    (rows, heads, chunks, _, width), span = v.shape, min(32, v.shape[-1])
    kept = (v.new_empty(rows, heads, chunks, k.shape[-1], width), torch.empty_like(v)) if keep else (None, None)
    sizes = chunks, out is None, heads // k.shape[1], CHUNK, k.shape[-1], width, span
    launch(_scan_kernel, (width // span, rows * heads), q, k, v, *rest, out, *kept, *sizes, num_stages=2)
    return kept


class _DeltaRule(torch.autograd.Function):
    """On [B, heads, n, C, ...]. No gradient passes through the state, which is updated in place."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, faded: Tensor, beta: Tensor, state: Tensor, learns: bool
    ) -> Tensor:
        (t, p), out = v.new_empty(2, *beta.shape, CHUNK), torch.empty_like(v)
        sizes = v.shape[1] // k.shape[1], CHUNK, k.shape[-1]
        launch(_invert_kernel, (v.shape[2], v.shape[0] * v.shape[1]), q, k, faded, beta, t, p, *sizes)
        ctx.save_for_backward(
            q, k, v, faded, beta, t, p, *_scan(q, k, v, faded, beta, t, p, state, out=out, keep=learns)
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (q, k, v, faded, beta, t, p, states, new), grad = ctx.saved_tensors, grad.contiguous()
        carried = torch.zeros_like(states[:, :, 0], dtype=torch.float32)
        later, residual = _scan(
            q, k, grad, faded, beta, t, p, carried, out=None, keep=True
        )  # of next S, and of T's operand
        key_heads = k.shape[1]
        q, k = (x.repeat_interleave(v.shape[1] // key_heads, dim=1) for x in (q, k))

        def dots(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(-1, keepdim=True, dtype=torch.float32)

        G, beta = faded[..., None], beta[..., None]
        decays, start, end = (G - G.mT).tril_().exp_().tril_(), G.exp(), (G[..., -1:, :] - G).exp()
        by_scores, by_lower = decays * (grad @ new.mT), (decays * (residual @ new.mT)).tril_(-1).neg_()
        read, recalled, stored, overlaps = grad @ states.mT, residual @ states.mT, new @ later.mT, by_lower * (k @ k.mT)
        pairs = (by_scores * (q @ k.mT)).addcmul_(overlaps, beta)
        leaving = end * dots(stored, k)
        recall = start * dots(recalled, k)
        d_beta = dots(residual, v) - recall + overlaps.sum(-1, keepdim=True)
        d_faded = (pairs - pairs.mT).sum(-1, keepdim=True) + start * dots(read, q) - beta * recall - leaving
        d_faded[..., -1, :] += leaving.sum(-2) + start[..., -1, :] * dots(later.flatten(-2), states.flatten(-2))

        by_scores, by_lower = by_scores.to(k.dtype), (beta * by_lower).to(k.dtype)
        d_query = (by_scores @ k).addcmul_(read, start)
        d_key = (
            (by_scores.mT @ q + (by_lower + by_lower.mT) @ k).addcmul_(recalled, -beta * start).addcmul_(stored, end)
        )
        d_query, d_key = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (d_query, d_key))
        return d_query, d_key, residual.mul_(beta), d_faded[..., 0], d_beta[..., 0], None, None


@rehearsed
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the last state. Inputs are [B, tokens, heads, ...], with queries and keys not yet normalised."""
    (rows, tokens, heads, width), size = value.shape, key.shape[-1]

    def chunked(x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, -tokens % CHUNK)) if tokens % CHUNK else x
        return x.transpose(1, 2).contiguous().unflatten(2, (-1, CHUNK))

    q, k = (
        rms_norm(chunked(x), x.new_zeros(size), 1e-6 / size, size**power) for x, power in ((query, -1.0), (key, -0.5))
    )
    state = (
        value.new_zeros(rows, heads, size, width, dtype=torch.float32)
        if state is None
        else state.float().contiguous().clone()
    )
    with torch.autocast(value.device.type, enabled=False):
        inputs = q, k, chunked(value), chunked(log_decay.float()).cumsum(-1), chunked(beta.float())
        out = _DeltaRule.apply(*inputs, state, torch.is_grad_enabled())
    return out.flatten(2, 3).transpose(1, 2)[:, :tokens], state


@triton.jit
def _convolve_step_kernel(x, state, weight, out, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SPAN: tl.constexpr):
    channels, taps = tl.program_id(0) * SPAN + tl.arange(0, SPAN)[:, None], tl.arange(0, TAPS)
    at, real = tl.program_id(1) * CHANNELS + channels, channels < CHANNELS
    window = tl.where(
        taps < TAPS - 1, tl.load(state + at * TAPS + taps + 1, real & (taps < TAPS - 1)), tl.load(x + at, real)
    )
    tl.debug_barrier()
    tl.store(state + at * TAPS + taps, window, real)
    mixed = tl.sum(
        window.to(tl.float32) * tl.load(weight + channels * TAPS + taps, real).to(tl.float32), 1, keep_dims=True
    )
    tl.store(out + at, mixed * tl.sigmoid(mixed), real)


@triton.jit
def _step_kernel(
    mixed, z, b, a, A_log, dt_bias, weight, state, out, eps, KEY_HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr
):
    head, heads, keys, values = tl.program_id(0), tl.num_programs(0), tl.arange(0, DK)[:, None], tl.arange(0, DV)
    own = tl.program_id(1).to(tl.int64) * heads + head
    mixed = mixed + tl.program_id(1) * (2 * KEY_HEADS * DK + heads * DV)
    pair = mixed + head // (heads // KEY_HEADS) * DK + keys
    q, k = tl.load(pair).to(tl.float32), tl.load(pair + KEY_HEADS * DK).to(tl.float32)
    q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * DK), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
    v = tl.load(mixed + 2 * KEY_HEADS * DK + head * DV + values).to(tl.float32)
    rate = tl.load(a + own).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    rate = tl.where(rate > 20, rate, tl.log(1 + tl.exp(rate))) * tl.exp(tl.load(A_log + head).to(tl.float32))
    memory = tl.load(state + (own * DK + keys) * DV + values).to(tl.float32) * tl.exp(-rate)
    memory += k * ((v - tl.sum(memory * k, 0)) * tl.sigmoid(tl.load(b + own).to(tl.float32)))
    tl.store(state + (own * DK + keys) * DV + values, memory)
    read, gate = tl.sum(memory * q, 0), tl.load(z + own * DV + values).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read) / DV + eps) * tl.load(weight + values).to(tl.float32)
    tl.store(out + own * DV + values, normed * gate * tl.sigmoid(gate))


def delta_step(net: Any, projected: list[Tensor], window: Tensor, state: Tensor) -> Tensor:
    """A Gated DeltaNet between its projections, for one token a row. It updates `window` and `state` in place."""
    qkv, z, b, a = projected
    (rows, channels, taps), mixed, out = window.shape, torch.empty_like(qkv), torch.empty_like(z)
    launch(
        _convolve_step_kernel, (-(-channels // 256), rows), qkv, window, net.conv1d.weight, mixed, channels, taps, 256
    )
    tensors, sizes = (mixed, z, b, a, net.A_log, net.dt_bias, net.norm.weight, state, out), state.shape[2:]
    launch(
        _step_kernel, (net.num_v_heads, rows), *tensors, net.layer_norm_epsilon, net.num_k_heads, *sizes, num_warps=8
    )
    return out
