"""These download OpenAI's ViT-B-32."""

import json

import pytest
import torch

from uota_fast.data.drawn import KNOWN
from uota_fast.model.clip import load_clip
from uota_fast.run import Run

pytestmark = pytest.mark.network


def test_the_demo_sorts_its_symbols(uota, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = json.loads(uota("train", "--json").stdout)
    run = Run.open(summary["run"])
    drawn = [path.partition("/")[0] for path in run.paths]
    right = [
        run.name(label) == (name if name in KNOWN else "unknown")
        for name, label in zip(drawn, run.verdict.label.tolist(), strict=True)
    ]
    assert summary["demo"]
    assert summary["unknowns_seem_to_be"]
    assert sum(right) > 0.8 * len(right)


def test_openai_weights_get_quick_gelu_by_name_and_from_a_bare_file():
    import open_clip

    expected = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    file = open_clip.download_pretrained(open_clip.get_pretrained_cfg("ViT-B-32", "openai"))
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    for arguments in (["ViT-B/32"], [file], ["ViT-B-32", file]):
        with torch.no_grad():
            torch.testing.assert_close(load_clip(*arguments).model.encode_image(pixels), expected.encode_image(pixels))
