import pytest
import torch

from uota_fast.active import learning
from uota_fast.active.learning import choose, learn
from uota_fast.model.taught import Taught
from uota_fast.model.verdict import UNKNOWN, Verdict

KNOWN = 4


def verdict_of(label):
    return Verdict(label, torch.full((len(label),), 0.9), torch.where(label == UNKNOWN, 0.1, 0.9))


def head(truth):
    return truth.where(truth < KNOWN, UNKNOWN)


def first_of(truth, *classes):
    return torch.tensor([int((truth == label).nonzero()[0]) for label in classes])


@pytest.mark.parametrize("seed", range(3))
def test_one_answer_makes_a_class_and_the_rest_stays_as_it_was(blobs, seed):
    embeddings, truth = blobs(range(9), seed=seed)
    rows = first_of(truth, 4, 5)
    taught = learn(embeddings, head(truth), rows, truth[rows], seed=seed)
    unseen, unseen_truth = blobs(range(12), seed=seed + 50)  # with three kinds that the run never held
    label = taught(unseen, verdict_of(head(unseen_truth))).label
    expected = unseen_truth.where(unseen_truth < 6, UNKNOWN)
    assert (label == expected)[unseen_truth < 9].all()
    assert (label == expected)[unseen_truth >= 9].float().mean() > 0.9


def test_answers_correct_the_old_classes(blobs):
    embeddings, truth = blobs(range(8))
    # Class 1 is rejected, 2 is taken for 0, a new class for 3, and so is something of no class.
    wrong = torch.tensor([0, UNKNOWN, 0, 3, 3, 3, UNKNOWN, UNKNOWN])[truth]
    right = torch.tensor([0, 1, 2, 3, 4, UNKNOWN, UNKNOWN, UNKNOWN])[truth]
    rows = first_of(truth, 1, 2, 4, 5)
    assert learn(embeddings, wrong, rows, right[rows], seed=0)(embeddings, verdict_of(wrong)).label.equal(right)


def test_a_class_may_hold_unlike_things(blobs):
    embeddings, truth = blobs(range(9))
    right = torch.tensor([0, 1, 2, 3, 4, 4, 4, 5, UNKNOWN])[truth]
    rows = first_of(truth, 4, 5, 6, 7)
    taught = learn(embeddings, head(truth), rows, right[rows], seed=0)
    assert taught(embeddings, verdict_of(head(truth))).label.equal(right)


def test_a_class_without_images_in_the_run_keeps_the_heads_word(blobs):
    embeddings, truth = blobs([0, 1, 2, 4, 5])
    rows = first_of(truth, 4)
    later, later_truth = blobs([3])
    taught = learn(embeddings, head(truth), rows, truth[rows], seed=0)
    assert taught(later, verdict_of(later_truth)).label.equal(later_truth)


def test_a_copy_gets_the_latest_answer_even_against_its_neighbours(blobs):
    embeddings, truth = blobs(range(6))
    embeddings[1] = embeddings[0]
    taught = learn(embeddings, head(truth), torch.tensor([0, 1]), torch.tensor([3, 2]), seed=0)
    verdict = taught(embeddings[:1], verdict_of(head(truth)[:1]))
    assert (verdict.label.item(), verdict.confidence.item()) == (2, 1)


@pytest.mark.parametrize("sample", [4096, 120])
def test_two_rounds_find_every_class(blobs, monkeypatch, sample):
    monkeypatch.setattr(learning, "SAMPLE", sample)
    embeddings, truth = blobs(range(12))
    start = verdict = verdict_of(head(truth))
    asked = torch.zeros(len(truth), dtype=torch.bool)
    for _ in range(2):
        asked[choose(embeddings, verdict, asked, 4, seed=0)] = True
        rows = asked.nonzero()[:, 0]
        verdict = learn(embeddings, start.label, rows, truth[rows], seed=0)(embeddings, start)
    assert verdict.label.equal(truth)


def test_any_small_collection_gives_a_module_that_can_be_stored():
    for seed in range(25):
        generator = torch.Generator().manual_seed(seed)
        count = 1 + seed
        embeddings = torch.randn(1 + seed % 7, 8, generator=generator)[torch.arange(count) % (1 + seed % 7)].half()
        label = torch.randint(-1, seed % 3, (count,), generator=generator)
        rows = choose(embeddings, verdict_of(label), torch.zeros(count, dtype=torch.bool), 1 + seed % 5, seed=seed)
        answers = torch.randint(-1, 4, (len(rows),), generator=generator)
        taught = learn(embeddings, label, rows, answers, seed=seed)
        rebuilt = Taught(**taught.config)
        rebuilt.load_state_dict(taught.state_dict())
        verdict = rebuilt(embeddings, verdict_of(label))
        assert all(map(torch.equal, verdict, taught(embeddings, verdict_of(label))))
        assert set(verdict.label.tolist()) <= {*label.tolist(), *answers.tolist()}
        assert all(((part >= 0) & (part <= 1)).all() for part in verdict[1:])
