"""pytest bench/ops: every op beside its peers. Values are checked before anything is timed."""

from functools import lru_cache
from itertools import accumulate
from time import perf_counter

import pytest
import torch

import uota_fast
from bench.ops.cases import CASES, targets
from bench.ops.contenders import CROSS_ENTROPY_PEERS, SCALE, contenders, inputs_of, step_of, thresholds_of, waited

_inputs = lru_cache(maxsize=1)(inputs_of)


@lru_cache(maxsize=1)
def _expected(case, name):
    return step_of(name, case.op, *(value.float() for value in _inputs(case)))()


def check_values(case, name, found):
    expected = _expected(case, "cross-entropy" if name in CROSS_ENTROPY_PEERS else "eager")
    # Half-precision logits are rough enough to flip a peer's masks and labels, and the peer is still timed.
    rough = case.dtype != torch.float32 and not name.startswith("fused")
    for value, right in zip(found, expected, strict=True):
        assert (value.float() - right).norm() <= (0.5 if rough else 0.02) * right.norm() + 1e-5


def check_masks_fire(case):
    view1, _, text = _inputs(case)
    label, confidence = uota_fast.classify(view1, text, SCALE)
    threshold_in, threshold_out = thresholds_of(text)
    shares = [
        (confidence >= threshold_in[label]).float().mean(),
        (1 - confidence >= threshold_out[label]).float().mean(),
    ]
    assert min(shares) > 0.1
    return [round(share.item(), 2) for share in shares]


def extra_memory(step, device):
    """The peak beyond the inputs, in MiB. It includes the gradients."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (event for event in profile.kineto_results.events() if event.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(accumulate(event.nbytes() for event in events)) / 2**20


@pytest.mark.benchmark(min_rounds=5, max_time=0.3)
@pytest.mark.parametrize(("case", "name"), [(case, name) for case in CASES for name in contenders(case)], ids=str)
def test_sweep(benchmark, record, case, name):
    try:
        step = step_of(name, case.op, *_inputs(case))
        check_values(case, name, step())
    except Exception as error:
        if name.startswith("fused"):
            raise
        record(case, name, {"problem": type(error).__name__})
        pytest.skip(f"{name} failed here: {error!r:.200}")
    started = perf_counter()
    found = {"MiB": None if "graph" in name else extra_memory(step, case.device)}
    slow = case.device == "cpu" and perf_counter() - started > 0.3
    if name == "fused":
        found["targets"] = targets(case)
        if case.op in ("objective", "open_set_loss"):
            found["masks on"] = check_masks_fire(case)
    benchmark.group = str(case)
    benchmark.extra_info.update(found)
    if slow:  # Calibration would take as long again.
        benchmark.pedantic(step, rounds=3)
    else:
        benchmark(waited(step, case.device))
    if benchmark.stats:
        record(case, name, found | {"seconds": benchmark.stats.stats.median})
