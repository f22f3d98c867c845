"""The experiment's frozen features, through the same cache as every other embedding."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import center_crop

from uota_fast import progress
from uota_fast.data.decode import Resize
from uota_fast.data.sources import Images, none_readable
from uota_fast.errors import UotaError
from uota_fast.model.clip import load_clip
from uota_fast.model.device import choose_device
from uota_fast.model.embed import embed_images
from uota_fast.model.tower import Tower

RESNET = "resnet50"
_RESNET_WEIGHTS = "resnet50.a1_in1k"


class ResNetTower:
    """timm's ImageNet ResNet-50, with as much of `Tower` as `embed_images` uses."""

    adapters = None
    precision = "fp32"
    key = _RESNET_WEIGHTS

    def __init__(self, device: torch.device) -> None:
        import timm

        try:
            model = timm.create_model(_RESNET_WEIGHTS, pretrained=True, num_classes=0)
        except OSError as error:
            raise UotaError(
                f"{_RESNET_WEIGHTS} could not be downloaded; check the connection and try again."
            ) from error
        self.device, self.model = device, model.eval().to(device).to(memory_format=torch.channels_last)
        config = timm.data.resolve_model_data_config(model)
        self.mean, self.std = (torch.tensor(config[name], device=device) for name in ("mean", "std"))
        self.size = config["input_size"][-1]
        self.clip = SimpleNamespace(resize=Resize(int(self.size / config["crop_pct"])), dim=model.num_features)

    @torch.inference_mode()
    def embed(self, pixels: Tensor) -> Tensor:
        normalised = ((pixels.to(self.device) / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        return F.normalize(self.model(center_crop(normalised, [self.size] * 2)), dim=1).cpu()


def frozen_tower(model: str, device: str = "auto", precision: str = "auto") -> Tower:
    chosen = choose_device(device)
    if model == RESNET:
        return cast(Tower, ResNetTower(chosen))
    return Tower(load_clip(model), device=chosen, precision=precision)


def embed_domains(
    domains: Mapping[str, tuple[Images, dict[str, str]]], model: str, device: str
) -> dict[str, tuple[list[str], Tensor]]:
    """The class names and features of each domain's readable images."""
    tower, found = frozen_tower(model, device), {}
    for name, (images, labels) in domains.items():
        paths, embeddings, skipped = embed_images(images, tower, label=f"Embedding {name}")
        if not paths:
            raise none_readable(skipped)
        if skipped:
            progress.notice(f"Skipped {len(skipped):,} unreadable images of {name}, such as {next(iter(skipped))!r}.")
        found[name] = [labels[path] for path in paths], embeddings
    return found
