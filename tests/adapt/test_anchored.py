"""The default recipe in a made-up embedding space with CLIP's proportions: a gap between images and texts, logits
that spread by about 3, and kinds that also have a look of their own, which no text describes."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from uota_fast.adapt import discovery, sample
from uota_fast.adapt.anchored import discover, fit_head, name_images, take_sample
from uota_fast.adapt.belief import believe, shipped_rounds
from uota_fast.adapt.evidence import gather
from uota_fast.adapt.nouns import Relatives
from uota_fast.adapt.reading import Reading, related
from uota_fast.adapt.sample import distinct_rows
from uota_fast.adapt.study import study
from uota_fast.adapt.texts import Nouns, Texts
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.model.verdict import UNKNOWN
from uota_fast.ops import ANCHOR_FREE, ANCHOR_KNOWN, ANCHOR_UNKNOWN

DIM, NOUNS, STEPS = 128, 400, 60
_world = F.normalize(torch.randn(2 * NOUNS + 2, DIM, generator=torch.Generator().manual_seed(99)), dim=1)
MEANINGS, LOOKS, (TEXT_SIDE, IMAGE_SIDE) = _world[:NOUNS], _world[NOUNS:-2], _world[-2:]
RELATIVE = 300  # a kind that is much like kind 0
MEANINGS[RELATIVE] = 0.6 * MEANINGS[0] + 0.8 * MEANINGS[RELATIVE]
TEXTS = F.normalize(0.8 * TEXT_SIDE + 0.6 * MEANINGS, dim=1)
VOCABULARY = Nouns([f"noun {row}" for row in range(NOUNS)], TEXTS, torch.zeros(NOUNS))


def photographs(counts, seed=0):
    kinds = torch.tensor([kind for kind, count in counts.items() for _ in range(count)])
    noise = torch.randn(len(kinds), DIM, generator=torch.Generator().manual_seed(seed)) / DIM**0.5
    images = 0.6 * IMAGE_SIDE + 0.3 * TEXT_SIDE + 0.4 * MEANINGS[kinds] + 0.2 * LOOKS[kinds] + 0.35 * noise
    return F.normalize(images, dim=1).half(), kinds


def texts_of(classes, reject=(), aliases=(), subtypes=()):
    """`aliases` and `subtypes` are further kinds that belong to the first class."""
    kinds = [*classes, *reject]
    families = [[kind] for kind in kinds]
    families[0] += [*aliases, *subtypes]
    relatives = [Relatives(set(family)) for family in families]
    owners = torch.tensor([*range(len(kinds)), *[0] * len(aliases)])
    names = TEXTS[[*kinds, *aliases]]
    return Texts(len(classes), [f"name {kind}" for kind in kinds], names, names, owners, relatives, VOCABULARY)


def found_in(images, texts, seed=0):
    return discover(take_sample(images, texts, seed), texts)


def names_in(images, texts):
    return name_images(take_sample(images, texts, 0), texts)


def train(images, texts, steps=STEPS, seed=0):
    return fit_head(images, texts, found_in(images, texts, seed), seed=seed, steps=steps)[0]


def assert_labels(head, images, kinds, wanted):
    """Every class, and the unknowns together, are at least nine tenths right."""
    truth = torch.tensor([wanted.get(kind, UNKNOWN) for kind in kinds.tolist()])
    label = head(images.float()).label
    for value in truth.unique():
        assert (label[truth == value] == value).float().mean() >= 0.9, (value, label[truth == value])


def evenly(kinds, count):
    return dict.fromkeys(kinds, count)


CASES = {
    "ordinary": (5, evenly(range(10), 30)),
    "one class": (1, evenly(range(8), 30)),
    "two classes": (2, evenly(range(8), 30)),
    "no unknowns": (6, evenly(range(6), 30)),
    "one class and no unknowns": (1, {0: 100}),
    "95% unknowns": (3, evenly(range(3), 10) | evenly(range(3, 22), 30)),
    "nothing but unknowns": (3, evenly(range(3, 9), 30)),
    "every unknown one of a kind": (4, evenly(range(4), 60) | evenly(range(4, 44), 1)),
    "classes with no images": (6, evenly(range(3, 10), 30)),
    "mostly classes with no images": (30, evenly(range(27, 34), 30)),
    "100 to 1": (3, {0: 500, 1: 5, 2: 5, 3: 40, 4: 5}),
    "20 images": (3, evenly(range(5), 4)),
}


@pytest.mark.parametrize(("classes", "counts"), CASES.values(), ids=CASES)
def test_labels_seen_and_unseen_images(classes, counts):
    images, kinds = photographs(counts)
    head, wanted = train(images, texts_of(range(classes))), {kind: kind for kind in range(classes)}
    assert_labels(head, images, kinds, wanted)
    assert_labels(head, *photographs(counts, seed=1), wanted)


def test_one_image_gets_its_class():
    images, kinds = photographs({1: 1})
    assert_labels(train(images, texts_of(range(3))), images, kinds, {1: 1})


def test_long_training_does_not_collapse():
    images, kinds = photographs(evenly(range(8), 20))
    assert_labels(train(images, texts_of(range(4)), steps=1000), images, kinds, {kind: kind for kind in range(4)})


def test_rejects_kinds_that_training_never_saw_and_keeps_an_empty_class():
    head = train(photographs(evenly(range(4), 40))[0], texts_of(range(5)), steps=200)
    assert_labels(head, *photographs({4: 20} | evenly(range(100, 130), 2)), {4: 4})


def test_copies_change_no_anchor():
    images, texts = photographs(evenly(range(8), 20))[0], texts_of(range(4))
    once = found_in(images, texts).anchors
    copied = found_in(torch.cat([images] * 5 + [images[:1]] * 3000), texts).anchors
    assert torch.equal(copied[: len(images)].clamp_max(4), once.clamp_max(4))
    assert (copied[5 * len(images) :] == once[0]).all()


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_beliefs_are_probabilities_and_ignore_the_order_of_classes(classes):
    images, order = photographs(evenly(range(8), 10))[0], list(range(classes))
    studied = study(take_sample(images, texts_of(order), 0).survey, VOCABULARY)
    forward, backward = (gather(studied, texts_of(kinds)) for kinds in (order, order[::-1]))
    rounds = shipped_rounds()
    assert set(rounds[0].linear) == {"constant", *forward.clues}
    belief, reversed_belief = believe(forward, rounds), believe(backward, rounds)
    torch.testing.assert_close(belief.sum(1), torch.ones(len(belief)))
    torch.testing.assert_close(reversed_belief[:, [*order[::-1], -1]], belief, atol=1e-3, rtol=0)


def test_a_noun_that_was_read_stands_in_its_nearest_relation_alone():
    texts = replace(texts_of(range(2)), relatives=[Relatives({0, 7}, {7, 8}, {0, 7, 8, 9, 50}), Relatives({9})])
    reading = Reading(torch.empty(0, DIM), 1.0, torch.tensor([3, 7, 8, 9]), torch.empty(0, 4))
    found = [[reading.nouns[mask].tolist() for mask in masks] for masks in related(reading, texts)]
    assert found == [[[7], [9]], [[8], []], [[9], []]]


def test_distinct_rows_keeps_one_of_each():
    images = photographs({0: 50})[0][torch.arange(500) % 50]
    assert sorted(distinct_rows(images, torch.Generator()).tolist()) == list(range(50))


def test_a_sample_finds_a_rare_class_and_anchors_every_image(monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE", 300)
    images, kinds = photographs({0: 3000, 1: 4, 2: 2000})
    anchors = found_in(images, texts_of(range(2))).anchors
    assert (anchors[kinds == 1] == 1).all()
    assert (anchors.clamp_max(2) == kinds).float().mean() > 0.99


def test_classes_past_the_shortlist_keep_their_columns(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_CONCEPTS", 20)
    images, kinds = photographs(evenly([7, 50, 99], 40))
    found = found_in(images, texts_of(range(100)))
    assert torch.equal(found.anchors, kinds)
    assert ((found.columns[:100] * TEXTS[:100]).sum(1) > 0.9).all()


def test_classes_past_the_shortlist_keep_their_images_and_take_no_unknowns(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_CONCEPTS", 4)
    images, kinds = photographs(evenly(range(4), 60) | evenly(range(4, 8), 10) | evenly(range(40, 70), 1))
    assert_labels(train(images, texts_of(range(30))), images, kinds, {kind: kind for kind in range(8)})


@pytest.mark.parametrize("relation", ["aliases", "subtypes"])
def test_another_name_or_a_subtype_brings_its_images_in(relation):
    images, kinds = photographs(evenly([0, 1, 2, 3, 4, RELATIVE], 30))
    assert_labels(train(images, texts_of(range(2))), images, kinds, {0: 0, 1: 1})
    head = train(images, texts_of(range(2), **{relation: [RELATIVE]}))
    assert_labels(head, images, kinds, {0: 0, 1: 1, RELATIVE: 0})


def test_a_name_to_reject_beats_being_a_subtype_and_names_its_images():
    images, kinds = photographs(evenly([0, 1, 2, 3, 4, RELATIVE], 30))
    texts = texts_of(range(2), reject=[RELATIVE], subtypes=[RELATIVE])
    assert_labels(train(images, texts), images, kinds, {0: 0, 1: 1})
    assert set(names_in(images, texts)[-30:]) == {f"name {RELATIVE}"}


def test_groups_share_a_name_and_a_stray_keeps_its_own():
    counts = evenly(range(6), 40) | {200: 1}
    names = names_in(photographs(counts)[0], texts_of(range(2)))
    assert Counter(names) == {f"noun {kind}": count for kind, count in counts.items()}


def test_given_anchors_override_the_discovery():
    images, kinds = photographs(evenly([0, 1, 2, 3, RELATIVE], 30))
    texts = texts_of(range(3))
    given = torch.full_like(kinds, ANCHOR_FREE)
    given[kinds == 2], given[(kinds == 1) | (kinds == RELATIVE)] = ANCHOR_UNKNOWN, ANCHOR_KNOWN
    found = found_in(images, texts).overridden(given, texts.classes)
    assert not found.doubts[given != ANCHOR_FREE].any()
    assert_labels(fit_head(images, texts, found, seed=0, steps=150)[0], images, kinds, {0: 0, 1: 1, RELATIVE: 0})


def test_the_head_is_less_sure_of_doubtful_anchors():
    images, kinds = photographs(evenly(range(4), 30))
    texts = texts_of(range(3))
    found = found_in(images, texts)
    found = found._replace(seconds=torch.full_like(kinds, len(found.columns) - 1), doubts=0.4 * (kinds == 1))
    head = fit_head(images, texts, found, seed=0, steps=200)[0]
    assert_labels(head, images, kinds, {0: 0, 1: 1, 2: 2})
    doubt = 1 - head(images.float()).confidence
    assert doubt[kinds == 1].mean() > 5 * doubt[kinds == 0].mean()


@pytest.mark.parametrize(
    ("counts", "filled"),
    [
        (evenly(range(8), 20), False),
        ({0: 100} | evenly(range(1, 21), 5), False),
        ({0: 150} | evenly(range(1, 9), 1), True),
    ],
)
def test_a_large_kind_does_not_take_the_mean(counts, filled):
    images, kinds = photographs(counts)
    surveyed = take_sample(images, texts_of(range(2)), 0).survey
    centred = F.normalize(images - surveyed.mean, dim=1)
    unlike = (kinds[:, None] > kinds) & (kinds > 0)
    assert (surveyed.sameness > 0.5) == filled
    assert (centred @ centred.T)[unlike].mean() < 0.05
    assert (centred[kinds == 0] @ centred[kinds == 0].T).mean() > 0.5


def test_a_seed_repeats_and_the_head_is_rebuilt_from_its_config():
    images, texts = photographs(evenly(range(5), 10))[0], texts_of(range(2))
    head, again = train(images, texts, steps=5, seed=3), train(images, texts, steps=5, seed=3)
    rebuilt = type(head)(**head.config)
    rebuilt.load_state_dict(again.state_dict())
    assert all(map(torch.equal, head(images.float()), rebuilt(images.float())))


@pytest.mark.parametrize("seed", range(8))
def test_any_small_collection_gets_finite_verdicts(seed):
    chance = random.Random(seed)
    images = photographs({kind: chance.randint(1, 4) for kind in chance.sample(range(9), chance.randint(1, 3))})[0]
    images = images[[0] * 7] if seed % 4 == 0 else images
    texts = texts_of(range(chance.randint(1, 5)), reject=[8] * (seed % 2))
    verdict = train(images, texts, steps=2)(images.float())
    assert ((verdict.label >= UNKNOWN) & (verdict.label < texts.classes)).all()
    assert all(((values >= 0) & (values <= 1)).all() for values in verdict[1:])
    assert len(names_in(images, texts)) == len(images)


def test_confidence_is_softened_and_labels_are_not():
    head = AnchoredHead(classes=1, backgrounds=1, dim=2)
    head.columns.copy_(torch.eye(2))
    verdict = head(torch.tensor([[0.8, 0.6], [0.6, 0.8]]))  # logits 20 apart
    assert verdict.label.tolist() == [0, UNKNOWN]
    torch.testing.assert_close(1 - verdict.confidence, torch.tensor([-20 / 3] * 2).sigmoid(), atol=1e-6, rtol=1e-3)
