"""pytest bench/ops -k crossover: where strips overtake one native call. Compare uota_fast/ops/backends.py."""

import pytest
import torch
from torch.utils.benchmark import Timer

from bench.ops.cases import Case
from bench.ops.contenders import inputs_of, step_of, waited
from uota_fast.ops import backends

# Each ladder doubles one size: (op, the batches, the classes).
BATCHES, CLASSES = [64, 128, 256, 512, 1024], [128, 512, 2048, 8192, 32768]
LADDERS = {
    "nt_xent by B": [("nt_xent", batch, 10) for batch in BATCHES],
    "clip_loss by B": [("clip_loss", 2 * batch, 10) for batch in BATCHES],
    "open_set_loss by B": [("open_set_loss", 4 * batch, 100) for batch in BATCHES],
    "open_set_loss by K": [("open_set_loss", 32, classes) for classes in CLASSES],
    "open_set_loss by both": [("open_set_loss", batch, 2 * batch) for batch in BATCHES],
    "classify by K": [("classify", 2048, classes // 2) for classes in BATCHES],
}
SETTINGS = [("cpu", ""), *[("cuda", ""), ("cuda", " + graph")] * torch.cuda.is_available()]


@pytest.mark.parametrize(("device", "graph"), SETTINGS)
@pytest.mark.parametrize("ladder", LADDERS)
def test_crossover(monkeypatch, capsys, ladder, device, graph):
    lines = []
    for op, batch, classes in LADDERS[ladder]:
        case = Case(device, op, batch, classes, 768, torch.float32 if device == "cpu" else torch.bfloat16)
        inputs, seconds = inputs_of(case), []
        rows, contrast = batch * (2 if op in ("nt_xent", "open_set_loss") else 1), op == "nt_xent"
        columns = {"nt_xent": 0, "clip_loss": batch}.get(op, classes)
        auto_is_whole = backends.is_whole(backends.choose("auto", inputs[0], rows, columns, contrast, op == "classify"))
        for name, limit in [("native", 1 << 40), ("native" if device == "cpu" else "triton", 0)]:
            with monkeypatch.context() as patch:
                patch.setattr(backends, "WHOLE_ON_CPU", (limit, limit))
                step = waited(step_of(name + graph, op, *inputs), device)
                timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
                seconds.append(timer.blocked_autorange(min_run_time=0.1).median)
        faster, taken = ("whole" if whole else "strips" for whole in (seconds[0] < seconds[1], auto_is_whole))
        times = f"whole {seconds[0] * 1e3:8.3f} ms, strips {seconds[1] * 1e3:8.3f} ms"
        lines.append(
            f"{case!s:46}{graph} {rows * (columns or rows):>9} logits: {times}; faster: {faster}, auto: {taken}"
        )
    with capsys.disabled():
        print("", *lines, sep="\n")
