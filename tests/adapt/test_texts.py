import pytest
import torch

from uota_fast.adapt import texts
from uota_fast.adapt.nouns import vocabulary
from uota_fast.data.classes import Concept
from uota_fast.model import text
from uota_fast.model.clip import load_clip

SENTENCES = ["a photo of a dog", "", "a photo of a", "a photo of a dog", "a photo of a dog sled", "猫", "long " * 200]


@pytest.fixture(scope="module")
def clip(tiny_model):
    return load_clip(tiny_model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("causal", [True, False])
def test_embeddings_are_the_models_own(clip, monkeypatch, causal, device):
    assert text._is_causal(clip.model)
    monkeypatch.setattr(text, "_is_causal", lambda model: causal)
    sentences = SENTENCES + [f"a photo of a {word}" for word in vocabulary().words[::60]]
    expected = clip.model.encode_text(clip.tokenize(sentences), normalize=True)
    torch.testing.assert_close(text.embed_texts(clip, sentences, device), expected, atol=1e-4, rtol=0)
    assert clip.model.token_embedding.weight.device.type == "cpu"


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("Dogs", "poodle", "wolf"),
        ("back_pack", "rucksack", "bag"),
        ("knives", "cleaver", "fork"),
        ("person", "girl", "cat"),
        ("Peaches", "peach", "plum"),
        ("peach", "peach orchard", "orchard"),
    ],
)
def test_a_family_holds_other_names_and_subtypes_but_no_siblings(name, inside, outside):
    family = {vocabulary().words[row] for row in vocabulary().family(name)}
    assert inside in family
    assert outside in set(vocabulary().words) - family


@pytest.mark.parametrize("name", ["red car", "dalmatian pup", "", "猫"])
def test_a_narrower_or_unlisted_name_has_no_family(name):
    assert not vocabulary().family(name)


@pytest.mark.parametrize(
    ("name", "wider", "kin", "unrelated"),
    [
        ("Sweaters", "garment", "skirt", "banana"),
        ("lemon", "fruit", "peach", "bicycle"),
        ("oat_milk", "milk", "yogurt", "dog"),
    ],
)
def test_wider_nouns_and_kin_stop_short_of_unrelated_things(name, wider, kin, unrelated):
    above, around = ({vocabulary().words[row] for row in rows} for rows in vocabulary().wider_and_kin([name]))
    assert wider in above
    assert kin in around - above
    assert unrelated not in above | around


@pytest.mark.parametrize("name", ["", "猫", "pet 7"])
def test_an_unlisted_name_has_no_kin(name):
    assert not any(vocabulary().wider_and_kin([name]))


def test_a_noun_goes_to_the_narrowest_name(clip):
    found = texts.describe(clip, [Concept("pet_7", ("dog",)), Concept("猫")], [Concept("terrier")])
    dog, unlisted, terrier = ({found.nouns.words[row] for row in own.family} for own in found.relatives)
    assert ("poodle" in dog, "fox terrier" in dog, "fox terrier" in terrier, unlisted) == (True, False, True, set())
    assert (found.classes, found.owners.tolist()) == (2, [0, 0, 1, 2])


def test_nouns_are_embedded_once_and_again_if_the_cache_is_damaged(clip, monkeypatch, tmp_path):
    monkeypatch.setenv("UOTA_CACHE", str(tmp_path))
    sizes = []

    def counted(clip, sentences, *options):
        sizes.append(len(sentences))
        return torch.ones(len(sentences), clip.dim)

    monkeypatch.setattr(texts, "embed_texts", counted)
    for damage in (False, True, False):
        texts.describe(clip, [Concept("dog")])
        if damage:
            next((tmp_path / "nouns").iterdir()).write_bytes(b"cut short")
    assert sizes == [5, len(vocabulary().words), 5, 5, len(vocabulary().words)]


def test_a_familiar_noun_is_less_of_a_surprise_however_many_tokens_it_has():
    surprise = dict(zip(vocabulary().words, vocabulary().surprises, strict=True))
    assert surprise["dog"] < surprise["trash can"] < surprise["hospice"] < surprise["greengage"]
