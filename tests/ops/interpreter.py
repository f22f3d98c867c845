"""A pytest plugin that runs the ops' Triton kernels in the interpreter."""

import numpy as np

from tests.model import emulation

emulation.DTYPES[emulation.tl.float16] = emulation.torch.float16
np.seterr(all="ignore")  # Kernels compute both sides of a `where`, and one may overflow.
