"""Seeded embeddings that behave like CLIP's at scale 100, so that both open-set masks fire."""

import torch


def embeddings(batch, classes, features, dtype=torch.float32, device="cpu", seed=0):
    """Two views [batch, features] and the text [classes, features], of assorted lengths."""
    generator = torch.Generator().manual_seed(seed)

    def directions(count):
        return torch.randn(count, features, generator=generator) / features**0.5

    def assorted(rows):
        return (rows * (0.5 + 15 * torch.rand(len(rows), 1, generator=generator))).to(device, dtype)

    common, traits, noise = directions(1), directions(classes), min(1, features / 768) ** 0.5
    label = torch.randint(classes, (batch,), generator=generator)
    # Every other image shows a class, more or less clearly; the rest show none.
    clarity = (0.4 + torch.rand(batch, 1, generator=generator)) * (torch.arange(batch)[:, None] % 2 == 0)
    image = common + clarity * traits[label] + 0.3 * noise * directions(batch)
    views = [assorted(image + 0.6 * noise * directions(batch)) for _ in range(2)]
    return *views, assorted(common + 0.3 * traits)
