"""The paper's four benchmarks: where their images lie, and which classes are known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uota_fast.errors import UotaError


@dataclass(frozen=True)
class Split:
    known: tuple[str, ...]
    unknown: tuple[str, ...]


@dataclass(frozen=True)
class Protocol:
    title: str
    domains: tuple[str, ...]
    classes: int
    known: int  # the first so many classes
    unknown: int  # the last so many; any in between are left out
    first: tuple[str, ...] = ()  # these come first; the others follow alphabetically
    delta_out: float = 0.5
    oracle_omega: float = 1.0

    def order(self, names: Sequence[str]) -> list[str]:
        """The classes in the order that splits count in. Capitals do not sort first, as in the data sets' own lists."""
        rank = {name: index for index, name in enumerate(self.first)}
        if absent := set(self.first) - {name.lower() for name in names}:
            raise UotaError(f"The data has no class {min(absent)!r}, which {self.title} has: check the folder or list.")
        if len(names) <= self.known:
            raise UotaError(
                f"{self.title} has {self.known} known classes and then unknown ones, but the data has {len(names)} in "
                f"all: give the folder that holds {', '.join(self.domains)}, or a domain's own folder or list file."
            )
        return sorted(names, key=lambda name: (rank.get(name.lower(), len(rank)), name.lower().replace(" ", "_")))

    def split(self, ordered: Sequence[str], known: int | None = None, unknown: int | None = None) -> Split:
        known, unknown = known or self.known, unknown or self.unknown
        return Split(tuple(ordered[:known]), tuple(ordered[known:][-unknown:]))

    def sweep(self, ordered: Sequence[str]) -> list[Split]:
        """The openness sweeps: vary the known classes with the unknown ones fixed, then the other way round."""
        usual = self.split(ordered)
        most_known = len(ordered) - len(usual.unknown)
        known = [min(most_known, round(self.known * factor)) for factor in (0.5, 1, 1.5, 2)]
        unknown = [round(len(usual.unknown) * factor) or 1 for factor in (0.25, 0.5, 1, 1.5, 2)]
        splits = [self.split(ordered, count, len(usual.unknown)) for count in known]
        return list(dict.fromkeys(splits + [self.split(ordered, None, count) for count in unknown]))


PROTOCOLS = {
    "office31": Protocol("Office-31", ("amazon", "webcam", "dslr"), 31, 10, 11),
    "officehome": Protocol("Office-Home", ("product", "realworld", "clipart", "art"), 65, 25, 40, oracle_omega=10),
    "visda": Protocol(
        "VisDA",
        ("validation",),
        12,
        6,
        6,
        first=("bicycle", "bus", "car", "motorcycle", "train", "truck"),
        delta_out=0.8,
        oracle_omega=10,
    ),
    "domainnet": Protocol(
        "DomainNet", ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"), 345, 100, 245, delta_out=0.8
    ),
}


def find_domains(protocol: Protocol, data: Sequence[Path]) -> dict[str, Path]:
    """The folder or list file of each domain. Each path is one domain's, or a folder that holds several."""
    found: dict[str, Path] = {}
    for path in data:
        if not path.exists():
            raise UotaError(f"{path} does not exist: give the folder of {protocol.title}, or a domain's list file.")
        own = _domain_of(protocol, path)
        inside = {} if own or path.is_file() else _domains_inside(protocol, path)
        # VisDA's list is validation/image_list.txt, and Office-31's classes are in amazon/images.
        for name, source in (
            inside or {own or _domain_of(protocol, path.absolute().parent) or path.stem: path}
        ).items():
            if name in found:
                raise UotaError(f"{found[name]} and {source} are both the domain {name}: give one of them.")
            found[name] = source / "images" if (source / "images").is_dir() else source
    return found


def _domains_inside(protocol: Protocol, folder: Path) -> dict[str, Path]:
    """A domain's folder holds all of it, so it wins over a list, which may hold a part or another machine's paths."""
    folders = sorted(path for path in folder.iterdir() if path.is_dir())
    lists = sorted([*folder.glob("*.txt"), *folder.glob("image_list/*.txt")])
    found = {}
    for domain in protocol.domains:
        for kind in (folders, lists):
            sources = [path for path in kind if _domain_of(protocol, path) == domain]
            if len(sources) > 1:
                raise UotaError(f"{sources[0]} and {sources[1]} are both the domain {domain}: give the one you mean.")
            if sources:
                found[domain] = sources[0]
                break
    return found


def _domain_of(protocol: Protocol, path: Path) -> str | None:
    """Domains go by names such as "Real World", "amazon_31_list.txt" and "clipart_test.txt"."""
    name = re.sub(r"[^a-z]", "", Path(path.absolute().name).stem.lower())
    return next((d for d in protocol.domains if re.fullmatch(f"{d}(images?)?(train|test|all)?(list)?", name)), None)
