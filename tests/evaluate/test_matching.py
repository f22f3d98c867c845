import pytest

from uota_fast.data.classes import Concept
from uota_fast.errors import UotaError
from uota_fast.evaluate.matching import match_labels


@pytest.mark.parametrize(
    ("name", "label", "same"),
    [
        ("back_pack", "Back Pack", True),
        ("back_pack", "backpack", True),
        ("T-shirt", "tshirts", True),
        ("caf\u00e9", "CAFE\u0301", True),
        ("St. John's wort", "st_johns_wort", True),
        ("boxes", "box", True),
        ("puppy", "Puppies", True),
        ("knife", "knives", True),
        ("bike", "003.bike", True),
        ("Chihuahua", "n02085620-Chihuahua", True),
        ("bike", "bike_helmet", False),
        ("phone", "mobile_phone", False),
        ("plan", "planes", False),
        ("C++", "C#", False),
        ("size 1.5", "size 15", False),
        ("2 euro", "1 euro", False),
        ("unknowns", "Unknown", False),
    ],
)
def test_spellings(name, label, same):
    assert match_labels([label], [Concept("other"), Concept(name)]) == {label: 1 if same else -1}


def test_a_closer_label_keeps_a_looser_one_out():
    assert match_labels(["glasses", "Glass", "glass"], [Concept("glass")]) == {"glasses": -1, "Glass": 0, "glass": 0}


def test_aliases_count_and_names_win_over_them():
    classes = [Concept("bike", ("bicycle", "motorbike")), Concept("motorbike")]
    assert match_labels(["Bicycle", "bike", "motorbike"], classes) == {"Bicycle": 0, "bike": 0, "motorbike": 1}


def test_an_ambiguous_label_is_refused():
    classes = [Concept("black bird"), Concept("blackbird")]
    assert match_labels(["Blackbird", "black_bird"], classes) == {"Blackbird": 1, "black_bird": 0}
    with pytest.raises(UotaError, match="'blackbirds' could mean 'black bird' or 'blackbird'"):
        match_labels(["blackbirds"], classes)
