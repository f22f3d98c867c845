"""UOTA added to the training of a Hugging Face CLIP model.

python examples/hugging_face_loop.py IMAGES bike,mug,keyboard

As in open_clip_loop.py, this is the bare objective, without the anchors that keep a long run safe.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2
from transformers import CLIPModel, CLIPProcessor

import uota_fast

parser = argparse.ArgumentParser()
parser.add_argument("images", type=Path, help="a folder of JPEG or PNG files")
parser.add_argument("classes", help="names, separated by commas")
parser.add_argument("--model", default="openai/clip-vit-base-patch32")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

model = CLIPModel.from_pretrained(args.model).to("cuda" if torch.cuda.is_available() else "cpu")
processor = CLIPProcessor.from_pretrained(args.model)
augment = v2.Compose([v2.RandomResizedCrop(224, scale=(0.4, 1)), v2.RandomHorizontalFlip()])
files = [file for file in args.images.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")]


def embed(images: list[Image.Image]) -> torch.Tensor:
    pixels = processor(images=[augment(image) for image in images], return_tensors="pt").to(model.device)
    return model.visual_projection(model.vision_model(**pixels).pooler_output)


with torch.no_grad():
    tokens = processor(
        text=[f"a photo of a {name}" for name in args.classes.split(",")], padding=True, return_tensors="pt"
    )
    text = model.text_projection(model.text_model(**tokens.to(model.device)).pooler_output)

criterion = uota_fast.UOTALoss(num_classes=len(text), dataset_size=len(files)).to(model.device)  # new
optimiser = torch.optim.AdamW([*model.vision_model.parameters(), model.logit_scale], lr=1e-6)
for step in range(args.steps):
    batch = [Image.open(files[i]).convert("RGB") for i in torch.randperm(len(files))[:16]]
    loss = criterion(embed(batch), embed(batch), text, model.logit_scale.exp())  # new
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
