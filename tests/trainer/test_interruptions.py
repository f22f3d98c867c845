"""Real processes, really killed, against one unbroken run."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from uota_fast.data.drawn import KNOWN
from uota_fast.run import Run

# Trains in a forked child for each "module:function:call:signal", which signals itself on that call.
# One process imports torch for all of them.
KILLER = """
import importlib, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
import open_clip, uota_fast.pipeline, uota_fast.evaluate.report
from uota_fast.cli import main

def strike(module, name, call, number):
    owner = importlib.import_module(module)
    original, calls = getattr(owner, name), []
    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == int(call):
            os.kill(os.getpid(), int(number))
        return original(*args, **kwargs)
    setattr(owner, name, counted)

for plan in sys.argv[1].split():
    if (child := os.fork()) == 0:
        strike(*plan.split(":"))
        main(sys.argv[2:])
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def command(shapes, tiny_model, tmp_path):
    images = shutil.copytree(shapes, tmp_path / "images")  # new files, so that none is in the cache
    options = ["--model", tiny_model, "--steps", 8, "--batch-size", 8, "--device", "cpu", "--checkpoint-seconds", 0]
    return [str(part) for part in ("train", images, "--classes", ",".join(KNOWN), "--adapter", "blocks", *options)]


def state(folder):
    run = Run.open(folder)
    tensors = {**run.adapter_weights, **run.head.state_dict(), "embeddings": run.embeddings}
    return tensors | {name: torch.tensor(values) for name, values in run.history.items()}


def test_killed_at_every_stage_it_resumes_to_the_same_bits(uota, command, tmp_path, monkeypatch):
    plans = [
        "uota_fast.model.embed:embed_pixels:2:9",  # embedding
        "uota_fast.adapt.blocks:augment:3:15",  # training
        "uota_fast.adapt.blocks:augment:2:2",
        "uota_fast.adapt.checkpoint:save:2:9",  # writing a checkpoint
        "uota_fast.model.embed:embed_pixels:2:9",  # embedding with the adapters
        "uota_fast.run:_commit:1:9",  # storing the run
        "uota_fast.run:write_table:1:9",  # writing the predictions
    ]
    killer = [sys.executable, "-c", KILLER, " ".join(plans), *command, "--out", tmp_path / "broken"]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    ended = subprocess.run(killer, capture_output=True, text=True, env=os.environ | threads, timeout=600)
    killed = str(-signal.SIGKILL)
    assert ended.stdout.split() == [killed, "143", "130", killed, killed, killed, killed], ended.stderr
    assert "Traceback" not in ended.stderr
    uota(*command, "--out", tmp_path / "broken")

    shutil.copytree(tmp_path / "images", tmp_path / "uncached")
    uota("train", tmp_path / "uncached", *command[2:], "--out", tmp_path / "whole")
    torch.testing.assert_close(state(tmp_path / "broken"), state(tmp_path / "whole"), rtol=0, atol=0)
    assert (tmp_path / "broken/predictions.csv").read_bytes() == (tmp_path / "whole/predictions.csv").read_bytes()
    assert not (tmp_path / "broken/.unfinished").exists()


def test_a_disk_that_fills_at_any_write_leaves_a_whole_run(uota, command, tmp_path, monkeypatch):
    out = tmp_path / "run"
    uota(*command, "--out", out, "--recipe", "paper")
    retrain = [*command, "--out", out, "--seed", 1, "--steps", 1, "--recipe", "paper", "--overwrite"]
    sync, writes_left = os.fsync, 0

    def filling(descriptor):
        nonlocal writes_left
        if (writes_left := writes_left - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for room in range(20):
        writes_left = room
        if (result := uota(*retrain, code=None)).exit_code == 0:
            break
        assert result.exit_code == 3
        assert "No space left" in result.stderr
        assert len(Run.open(out).verdict.label) == 54
        assert len(Path(out / "predictions.csv").read_text().splitlines()) == 55
    assert room >= 5
    assert (result.exit_code, Run.open(out).settings.seed) == (0, 1)


def test_a_folder_has_one_writer(uota, command, tmp_path):
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another uota command" in uota(*command, "--out", tmp_path / "run", code=1).stderr


def test_two_gloo_ranks_train_as_one_process_does(uota, command, tmp_path):
    options = [*command[1:], "--recipe", "paper", "--learning-rate", "1e-3", "--precision", "fp32"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [*torchrun, "-m", "uota_fast.train", *options, "--out", tmp_path / "two"]
    ended = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("54 images") == 1
    uota("train", *options, "--out", tmp_path / "one")
    two, one = state(tmp_path / "two"), state(tmp_path / "one")
    assert Run.open(tmp_path / "two").environment["ranks"] == 2
    torch.testing.assert_close(two.pop("embeddings"), one.pop("embeddings"), atol=2e-3, rtol=0)
    torch.testing.assert_close(two, one, atol=2e-4, rtol=1e-3)
