"""The peer of `uota predict`, as open_clip's README would have it: python open_clip_loop.py IMAGES CLASSES"""

import sys
from pathlib import Path

import open_clip
import torch
from PIL import Image

files, classes = sorted(Path(sys.argv[1]).iterdir()), sys.argv[2].split(",")
model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
tokens = open_clip.get_tokenizer("ViT-B-32")([f"a photo of a {name}" for name in classes])
with torch.inference_mode():
    text = model.eval().encode_text(tokens, normalize=True)
    for start in range(0, len(files), 32):
        batch = torch.stack([preprocess(Image.open(file)) for file in files[start : start + 32]])
        print(*(classes[label] for label in (model.encode_image(batch, normalize=True) @ text.T).argmax(1)), sep="\n")
