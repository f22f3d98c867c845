"""Attention for a ViT's short sequences, on packed rows of queries, keys and values. Scores are in base 2.

257 tokens are four whole tiles and one token, 197 are three and five. Those last few get a tile of 16, as queries
and as keys, instead of another whole one. The backward does not read the output, so it is not saved, and uses no
atomics, so the same input gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uota_fast.model.fused import support
from uota_fast.model.fused.stream import FP8
from uota_fast.model.fused.tiles import TILES

HEAD = tl.constexpr(support.HEAD_WIDTH)
LN2 = tl.constexpr(0.6931471805599453)

# The grid is (tiles of an image's tokens, heads, images). SHAPE is (tokens, width).


@triton.jit
def _head(array: tl.tensor, STRIDE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    return array + tl.program_id(2).to(tl.int64) * (SHAPE[0] * STRIDE) + tl.program_id(1) * HEAD


@triton.jit
def _token_values(array: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return array + (tl.program_id(2).to(tl.int64) * (SHAPE[1] // HEAD) + tl.program_id(1)) * SHAPE[0]


@triton.jit
def _load(
    head: tl.tensor, token: tl.tensor, STRIDE: tl.constexpr, SHAPE: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    at = head + token[:, None] * STRIDE + tl.arange(0, HEAD)[None, :]
    return tl.load(at, token[:, None] < SHAPE[0], other=0.0) if RAGGED else tl.load(at)


@triton.jit
def _store(head: tl.tensor, token: tl.tensor, value: tl.tensor, STRIDE: tl.constexpr, SHAPE: tl.constexpr) -> None:
    tl.store(head + token[:, None] * STRIDE + tl.arange(0, HEAD)[None, :], value, token[:, None] < SHAPE[0])


@triton.jit
def _meet_keys(q: tl.tensor, qkv: tl.tensor, key: tl.tensor, SHAPE: tl.constexpr, RAGGED: tl.constexpr) -> tl.tuple:
    k = _load(qkv + SHAPE[1], key, 3 * SHAPE[1], SHAPE, RAGGED)
    v = _load(qkv + 2 * SHAPE[1], key, 3 * SHAPE[1], SHAPE, RAGGED)
    scores = tl.dot(q, k.T)
    if RAGGED:
        scores = tl.where(key[None, :] < SHAPE[0], scores, float("-inf"))
    return scores, k, v


@triton.jit
def _output_step(
    state: tl.tuple, fixed: tl.tuple, key: tl.tensor, SHAPE: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    mixed, total, peak = state
    q, qkv = fixed
    scores, _, v = _meet_keys(q, qkv, key, SHAPE, RAGGED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return tl.dot(weights.to(v.dtype), v, mixed * decay[:, None]), total * decay + tl.sum(weights, 1), new_peak


@triton.jit
def _query_step(
    state: tl.tuple, fixed: tl.tuple, key: tl.tensor, SHAPE: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    # dq = sum p (dp - delta) k with delta = sum p dp. Keeping the two terms apart lets one pass find delta too.
    pulled, mean_key, delta = state
    q, out_grad, lse, qkv = fixed
    scores, k, v = _meet_keys(q, qkv, key, SHAPE, RAGGED)
    p = tl.exp2(scores - lse[:, None])
    pull = p * tl.dot(out_grad, v.T)
    return tl.dot(pull.to(k.dtype), k, pulled), tl.dot(p.to(k.dtype), k, mean_key), delta + tl.sum(pull, 1)


@triton.jit
def _key_step(
    state: tl.tuple, fixed: tl.tuple, query: tl.tensor, SHAPE: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    # Queries past the end load as zeros, and so add nothing.
    k_grad, v_grad = state
    k, v, qkv, out_grads, lses, deltas = fixed
    q = _load(qkv, query, 3 * SHAPE[1], SHAPE, RAGGED)
    out_grad = _load(out_grads, query, SHAPE[1], SHAPE, RAGGED)
    lse = tl.load(lses + query, query < SHAPE[0], other=0.0)
    delta = tl.load(deltas + query, query < SHAPE[0], other=0.0)
    p = tl.exp2(tl.dot(k, q.T) - lse[None, :])
    score_grad = p * (tl.dot(v, out_grad.T) - delta[None, :])
    return tl.dot(score_grad.to(q.dtype), q, k_grad), tl.dot(p.to(q.dtype), out_grad, v_grad)


@triton.jit
def _sweep(step: tl.constexpr, state: tl.tuple, fixed: tl.tuple, SHAPE: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Fold `step` over an image's tokens: whole tiles, then the rest. TILING is (tile, tile of the rest)."""
    whole: tl.constexpr = SHAPE[0] // TILING[0] * TILING[0]
    if whole > 0:
        for start in range(0, whole, TILING[0]):
            state = step(state, fixed, start + tl.arange(0, TILING[0]), SHAPE, False)
    if whole < SHAPE[0]:
        state = step(state, fixed, whole + tl.arange(0, TILING[1]), SHAPE, True)
    return state


@triton.jit
def _outputs(arrays: tl.tuple, query: tl.tensor, SHAPE: tl.constexpr, TILING: tl.constexpr) -> None:
    qkv, out, lses, out_scale = arrays
    qkv = _head(qkv, 3 * SHAPE[1], SHAPE)
    q = _load(qkv, query, 3 * SHAPE[1], SHAPE, True)
    state = tl.zeros(q.shape, tl.float32), tl.zeros(query.shape, tl.float32), tl.full(query.shape, -1e30, tl.float32)
    mixed, total, peak = _sweep(_output_step, state, (q, qkv), SHAPE, TILING)
    tl.store(_token_values(lses, SHAPE) + query, peak + tl.log2(total), query < SHAPE[0])
    mixed *= (1 / total)[:, None]
    if out.dtype.element_ty.is_fp8():
        mixed *= tl.load(out_scale + tl.program_id(1) * HEAD + tl.arange(0, HEAD))[None, :]
    _store(_head(out, SHAPE[1], SHAPE), query, mixed, SHAPE[1], SHAPE)


@triton.jit
def _query_gradients(arrays: tl.tuple, query: tl.tensor, SHAPE: tl.constexpr, TILING: tl.constexpr) -> None:
    qkv, out_grads, lses, deltas, qkv_grad = arrays
    qkv = _head(qkv, 3 * SHAPE[1], SHAPE)
    q = _load(qkv, query, 3 * SHAPE[1], SHAPE, True)
    out_grad = _load(_head(out_grads, SHAPE[1], SHAPE), query, SHAPE[1], SHAPE, True)
    lse = tl.load(_token_values(lses, SHAPE) + query, query < SHAPE[0], other=0.0)
    state = tl.zeros(q.shape, tl.float32), tl.zeros(q.shape, tl.float32), tl.zeros(query.shape, tl.float32)
    pulled, mean_key, delta = _sweep(_query_step, state, (q, out_grad, lse, qkv), SHAPE, TILING)
    tl.store(_token_values(deltas, SHAPE) + query, delta, query < SHAPE[0])
    _store(_head(qkv_grad, 3 * SHAPE[1], SHAPE), query, (pulled - delta[:, None] * mean_key) * LN2, 3 * SHAPE[1], SHAPE)


@triton.jit
def _key_gradients(arrays: tl.tuple, key: tl.tensor, SHAPE: tl.constexpr, TILING: tl.constexpr) -> None:
    qkv, out_grads, lses, deltas, qkv_grad = arrays
    qkv, qkv_grad = _head(qkv, 3 * SHAPE[1], SHAPE), _head(qkv_grad, 3 * SHAPE[1], SHAPE)
    # Rows past the end repeat the last key: zeros could score far above every real key, and overflow.
    real = tl.minimum(key, SHAPE[0] - 1)
    k = _load(qkv + SHAPE[1], real, 3 * SHAPE[1], SHAPE, False)
    v = _load(qkv + 2 * SHAPE[1], real, 3 * SHAPE[1], SHAPE, False)
    fixed = k, v, qkv, _head(out_grads, SHAPE[1], SHAPE), _token_values(lses, SHAPE), _token_values(deltas, SHAPE)
    state = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    k_grad, v_grad = _sweep(_key_step, state, fixed, SHAPE, TILING)
    _store(qkv_grad + SHAPE[1], key, k_grad * LN2, 3 * SHAPE[1], SHAPE)
    _store(qkv_grad + 2 * SHAPE[1], key, v_grad, 3 * SHAPE[1], SHAPE)


@triton.jit
def _attention(
    arrays: tl.tuple, work: tl.constexpr, SHAPE: tl.constexpr, OWN: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Give `work` this program's tokens: a whole tile, or the rest. OWN is (tile, tile of the rest)."""
    start = tl.program_id(0) * OWN[0]
    if OWN[0] == OWN[1]:  # noqa: SIM114 (known when compiling, unlike the next test)
        work(arrays, start + tl.arange(0, OWN[0]), SHAPE, TILING)
    elif start + OWN[0] <= SHAPE[0]:
        work(arrays, start + tl.arange(0, OWN[0]), SHAPE, TILING)
    else:
        work(arrays, start + tl.arange(0, OWN[1]), SHAPE, TILING)


def _launch(work: triton.JITFunction, tile_name: str, tokens: int, qkv: Tensor, *arrays: Tensor) -> None:
    tile, width = TILES[tile_name], qkv.shape[1] // 3
    own, tiling = ((size, max(16, triton.next_power_of_2(tokens % size))) for size in (tile.rows, tile.columns))
    grid = triton.cdiv(tokens, tile.rows), width // HEAD.value, len(qkv) // tokens
    _attention[grid]((qkv, *arrays), work, (tokens, width), own, tiling, **tile.launch)


def attend(qkv: Tensor, tokens: int, out_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """[images x tokens, 3 width] to [images x tokens, width], and the scores' log-sum-exp for the backward.

    With `out_scale` [width], the output is multiplied by it and written in e4m3.
    """
    width = qkv.shape[1] // 3
    out = qkv.new_empty(len(qkv), width, dtype=qkv.dtype if out_scale is None else FP8)
    lses = qkv.new_empty(len(qkv) // tokens, width // HEAD.value, tokens, dtype=torch.float32)
    _launch(_outputs, "attention", tokens, qkv, out, lses, lses if out_scale is None else out_scale)
    return out, lses


def attend_backward(out_grad: Tensor, qkv: Tensor, lses: Tensor) -> Tensor:
    deltas, qkv_grad = torch.empty_like(lses), torch.empty_like(qkv)
    for work in (_query_gradients, _key_gradients):
        _launch(work, "attention_backward", lses.shape[2], qkv, out_grad, lses, deltas, qkv_grad)
    return qkv_grad
