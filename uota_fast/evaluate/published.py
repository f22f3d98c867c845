"""The paper's HOS (tables 2 to 5), to print beside ours. Each row follows the order of its protocol's domains."""

from uota_fast.evaluate.protocols import PROTOCOLS

# The Office-Home oracle rows are read from the part of table 2 whose means agree with them.
HOS: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("office31", "ViT-L-14"): {
        "zero-shot": (48.0, 57.0, 65.3),
        "UOTA": (93.8, 94.7, 99.3),
        "zero-shot, oracle": (96.8, 97.8, 98.0),
        "UOTA, oracle": (97.2, 100.0, 100.0),
        "out": (87.6, 89.3, 92.6),
        "contrast": (66.9, 64.2, 68.1),
        "in + contrast": (47.6, 57.4, 66.3),
        "out + contrast": (89.2, 89.9, 92.9),
        "in + out": (92.9, 94.7, 94.6),
    },
    ("office31", "ViT-B-16"): {"zero-shot": (53.7, 49.4, 55.2), "UOTA": (89.6, 96.0, 98.1)},
    ("office31", "ViT-B-32"): {"zero-shot": (52.7, 66.1, 63.6), "UOTA": (89.5, 87.2, 88.6)},
    ("officehome", "ViT-L-14"): {
        "zero-shot": (57.4, 63.9, 63.1, 69.2),
        "UOTA": (92.8, 92.2, 85.4, 83.7),
        "zero-shot, oracle": (97.0, 98.7, 93.6, 96.3),
        "UOTA, oracle": (98.1, 98.9, 95.1, 97.1),
    },
    ("officehome", "ViT-B-16"): {"zero-shot": (61.6, 66.2, 67.7, 69.8), "UOTA": (87.0, 87.4, 79.1, 79.1)},
    ("officehome", "ViT-B-32"): {"zero-shot": (65.6, 68.1, 67.2, 69.5), "UOTA": (84.2, 86.2, 75.1, 75.9)},
    ("visda", "ViT-L-14"): {
        "zero-shot": (83.1,),
        "UOTA": (93.7,),
        "zero-shot, oracle": (94.0,),
        "UOTA, oracle": (96.1,),
    },
    ("visda", "ViT-B-16"): {"zero-shot": (85.2,), "UOTA": (89.7,)},
    ("visda", "ViT-B-32"): {"zero-shot": (84.0,), "UOTA": (85.3,)},
    ("domainnet", "ViT-L-14"): {
        "zero-shot": (77.6, 65.7, 74.3, 34.8, 81.1, 76.3),
        "UOTA": (82.4, 68.7, 77.0, 35.9, 85.2, 77.3),
        "zero-shot, oracle": (93.5, 82.2, 89.9, 49.3, 96.2, 91.0),
        "UOTA, oracle": (94.3, 84.7, 91.4, 58.4, 96.3, 91.4),
    },
}


def published(dataset: str, model: str, method: str, domain: str) -> float | None:
    row = HOS.get((dataset, model), {}).get(method, ())
    return dict(zip(PROTOCOLS[dataset].domains, row, strict=False)).get(domain)
