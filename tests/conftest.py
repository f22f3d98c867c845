import json
import os
import shutil

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before uota_fast can say so

TINY_CONFIG = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 1, "layers": 1},
}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "network: downloads real weights")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch sees none"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UOTA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The name of a small open_clip model with random weights."""
    import open_clip
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("tiny-model")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CONFIG}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**TINY_CONFIG).state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Six drawn images of each of nine symbols, in a subfolder a symbol. Copy it before changing it."""
    from uota_fast.data.drawn import draw_symbols

    folder = tmp_path_factory.mktemp("shapes")
    draw_symbols(folder, 6, size=48)
    return folder


@pytest.fixture(scope="session")
def uota():
    """Runs the command in this process and gives click's result. `code` is the exit code expected; None takes any."""
    from click.testing import CliRunner

    from uota_fast.cli import main

    def run(*args, code=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result

    return run


@pytest.fixture(scope="session")
def _first_run(tmp_path_factory, uota, shapes, tiny_model):
    from uota_fast.data.drawn import KNOWN

    folder = tmp_path_factory.mktemp("trained") / "run"
    options = ["--model", tiny_model, "--steps", 20, "--device", "cpu"]
    uota("train", shapes, "--classes", ",".join(KNOWN), "--out", folder, *options)
    return folder


@pytest.fixture
def trained_run(_first_run, tmp_path):
    """A fresh copy of a run on `shapes`, with the classes umbrella, scissors, airplane, anchor and heart."""
    return shutil.copytree(_first_run, tmp_path / "run")


@pytest.fixture(scope="session")
def _browser():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def browser_page(_browser):
    with _browser.new_context() as context:
        yield context.new_page()
