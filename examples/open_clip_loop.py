"""UOTA added to an open_clip training loop.

python examples/open_clip_loop.py IMAGES bike,mug,keyboard

This is the bare objective. Left to run for long it can end by rejecting every image: `uota train` prevents that
with anchors, which `criterion` also takes.
"""

import argparse
from pathlib import Path

import open_clip
import torch
from PIL import Image
from torchvision.transforms import v2

import uota_fast

parser = argparse.ArgumentParser()
parser.add_argument("images", type=Path, help="a folder of JPEG or PNG files")
parser.add_argument("classes", help="names, separated by commas")
parser.add_argument("--model", default="ViT-B-32-quickgelu")
parser.add_argument("--pretrained", default="openai")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
paths = sorted(path for path in args.images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
model = open_clip.create_model(args.model, args.pretrained or None, device=device)
config = model.visual.preprocess_cfg
augment = v2.Compose(
    [
        v2.RandomResizedCrop(config["size"], scale=(0.4, 1)),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(config["mean"], config["std"]),
    ]
)
prompts = [f"a photo of a {name}" for name in args.classes.split(",")]
with torch.no_grad():
    text = model.encode_text(open_clip.get_tokenizer(args.model)(prompts).to(device))

criterion = uota_fast.UOTALoss(len(text), len(paths)).to(device)  # new
optimiser = torch.optim.AdamW([*model.visual.parameters(), model.logit_scale], lr=1e-6)
for step in range(args.steps):
    images = [Image.open(paths[i]).convert("RGB") for i in torch.randperm(len(paths))[:16]]
    view1, view2 = (model.encode_image(torch.stack([augment(each) for each in images]).to(device)) for _ in range(2))
    loss = criterion(view1, view2, text, model.logit_scale.exp())  # new
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
