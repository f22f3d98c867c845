import csv

import pytest
import torch
import torch.nn.functional as F


@pytest.fixture(scope="session")
def blobs():
    """Unit embeddings around one centre a class, and their labels. A `domain` shifts them all."""

    def make(classes, each=30, seed=0, domain=0, dim=128):
        centres = F.normalize(torch.randn(64, dim, generator=torch.Generator().manual_seed(1000)), dim=1)
        labels = torch.tensor(list(classes)).repeat_interleave(each)
        noise = torch.randn(len(labels), dim, generator=torch.Generator().manual_seed(seed))
        return F.normalize(centres[labels] + centres[-1 - domain] + 0.5 * noise / dim**0.5, dim=1), labels

    return make


@pytest.fixture(scope="session")
def rows():
    def read(file):
        with file.open(newline="", encoding="utf-8") as opened:
            return list(csv.DictReader(opened))

    return read


@pytest.fixture(scope="session")
def fill(rows):
    """Answers every question of a CSV with its image's folder, and returns the answers."""

    def answer(file):
        answered = [row | {"label": row["path"].split("/")[0]} for row in rows(file)]
        with file.open("w", newline="", encoding="utf-8") as opened:
            writer = csv.DictWriter(opened, list(answered[0]))
            writer.writeheader()
            writer.writerows(answered)
        return {row["path"]: row["label"] for row in answered}

    return answer


@pytest.fixture
def no_report(monkeypatch):
    """The report takes most of `teach`'s time on a small run."""
    monkeypatch.setattr("uota_fast.active.teach.write_report", lambda run: None)
