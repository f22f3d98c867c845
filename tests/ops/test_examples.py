"""The examples run, on tiny random models."""

import math
import runpy
import string
import sys

import pytest


@pytest.fixture
def example(shapes, pytestconfig, monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, str(shapes), "anchor,heart,umbrella", "--steps=2", *options])
        names = runpy.run_path(str(pytestconfig.rootpath / "examples" / name))
        losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
        assert len(losses) == 2 and all(0 < loss < math.inf for loss in losses)
        assert len(names["optimiser"].state) > 10  # Gradients reached the image tower.

    return run


def test_open_clip(example, tiny_model):
    example("open_clip_loop.py", f"--model={tiny_model}", "--pretrained=")


def test_hugging_face(example, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = [
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(tmp_path)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tower | {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=tower, projection_dim=16)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    example("hugging_face_loop.py", f"--model={tmp_path}")
