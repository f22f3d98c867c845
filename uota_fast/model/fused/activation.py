"""GELU and QuickGELU with their derivatives, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def gelu(x: tl.tensor, QUICK: tl.constexpr) -> tl.tuple:
    """The value and the slope; the compiler drops whichever goes unused."""
    if QUICK:
        gate = 1 / (1 + tl.exp2(x * -2.4554669595930156))  # sigmoid(1.702 x)
        value = x * gate
        slope = gate + 1.702 * value * (1 - gate)
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * gate
        slope = gate + x * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)  # the normal density
    return value, slope
