"""The run folder: the only code that knows its format (docs/runs.md).

run.json names the weights file and the images file. A change writes new files, then replaces run.json, then
removes the old ones, so the folder holds one whole state at every moment.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from uota_fast.adapt.checkpoint import History
from uota_fast.data.classes import UNKNOWN_LABEL, fold
from uota_fast.data.sources import Images
from uota_fast.data.tables import write_table
from uota_fast.errors import UotaError
from uota_fast.model.anchored_head import AnchoredHead
from uota_fast.model.clip import Clip
from uota_fast.model.head import ThresholdHead
from uota_fast.model.taught import Taught
from uota_fast.model.verdict import UNKNOWN, Verdict
from uota_fast.settings import Settings
from uota_fast.storage import atomic

FORMAT = 1
PREDICTION_COLUMNS = ("path", "label", "confidence")
MANIFEST = "run.json"
PREDICTIONS = "predictions.csv"
_ANSWERS = "answers.json"
SKIPPED = "skipped.csv"
# The only classes that a run can name, by the name that it stores.
_MODULES = {"ThresholdHead": ThresholdHead, "AnchoredHead": AnchoredHead, "Taught": Taught}
_DECIDE_LOGITS = 2**25


@dataclass
class Trained:
    """What training hands over to be stored."""

    settings: Settings
    clip: Clip
    environment: dict[str, Any]  # the device, the precision and the versions
    head: nn.Module
    adapters: nn.Module | None
    images: Images
    embeddings: Tensor
    states: Tensor  # of the files, before they were embedded
    before: Tensor
    seems: list[str]
    history: History
    skipped: dict[str, str]


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._read()

    @classmethod
    def open(cls, folder: Path | str) -> "Run":
        return cls(Path(folder))

    @classmethod
    def write(cls, folder: Path, job: str, trained: Trained) -> "Run":
        """Store a newly trained run in place of any other. Answers stay, to be taught again."""
        previous = _read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
        nouns = {noun: index for index, noun in enumerate(dict.fromkeys(trained.seems))}
        notes = {"paths": trained.images.paths, "nouns": list(nouns), "skipped": trained.skipped}
        per_image = {
            "embeddings": trained.embeddings,
            "states": trained.states,
            "before": trained.before,
            "seems": torch.tensor([nouns[noun] for noun in trained.seems], dtype=torch.int32),
            "notes": torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8),
            **{f"history.{name}": torch.tensor(values) for name, values in trained.history.items()},
        }
        root = trained.images.root
        manifest: dict[str, Any] = {
            "format": FORMAT,
            "job": job,  # a digest of the settings, the model and the state of every image
            "settings": trained.settings.as_dict(),
            "model": asdict(trained.clip),
            "environment": trained.environment,
            "source": str(trained.images.source or root),
            "root": str(root),
            "root_from_here": os.path.relpath(root.resolve(), folder.resolve()),
            "head": _describe(trained.head),
            "taught": None,
            "taught_names": [],
            "last_taught_config": previous.get("last_taught_config"),
            "images_file": _write_tensors(folder, "images", per_image),
            "weights_file": _write_tensors(folder, "weights", _weights(head=trained.head, adapters=trained.adapters)),
        }
        _commit(folder, manifest)
        return cls(folder)

    def _read(self) -> None:
        for cached in ("verdict", "images", "paths", "seems", "embeddings", "_notes"):
            self.__dict__.pop(cached, None)
        if not (self.folder / MANIFEST).is_file():
            if Workspace(self.folder).started_job() is not None:
                raise UotaError(f"Training in {self.folder} has not finished; run the same command to resume it.")
            raise UotaError(f"{self.folder} is not a run folder; give the --out folder of `uota train`.")
        self.manifest = manifest = _read_json(self.folder / MANIFEST)
        if manifest.get("format") != FORMAT:
            raise UotaError(f"{self.folder} has run format {manifest.get('format')}, not {FORMAT}; upgrade uota_fast.")
        with self._intact():
            self.settings = Settings(**manifest["settings"])
            self.clip = Clip.from_dict(manifest["model"])
            self.environment: dict[str, Any] = manifest["environment"]
            self.classes = [concept.name for concept in self.settings.classes]
            self.labels: list[str] = self.classes + manifest["taught_names"]
            self._weights = self._tensors("weights_file")
            self.head: AnchoredHead | ThresholdHead = _rebuild(manifest["head"], self._part("head"))
            self.taught: Taught | None = (
                _rebuild(manifest["taught"], self._part("taught")) if manifest["taught"] else None
            )
        saved = _read_json(self.folder / _ANSWERS) if (self.folder / _ANSWERS).exists() else {}
        self.answers: dict[str, str] = saved.get("answers", {})
        self.asked: set[str] = set(saved.get("asked", ()))

    @property
    def adapter_weights(self) -> dict[str, Tensor]:
        """The block adapters' state, empty where the run has none."""
        return self._part("adapters")

    @property
    def source(self) -> str:
        """The folder, list or shard that it was trained on."""
        return self.manifest["source"]

    @property
    def last_taught_config(self) -> dict[str, Any] | None:
        """The config of the last taught module, which outlives training again."""
        return self.manifest["last_taught_config"]

    @cached_property
    def embeddings(self) -> Tensor:
        return self._tensors("images_file", "embeddings")["embeddings"]

    @property
    def states(self) -> Tensor:
        return self._tensors("images_file", "states")["states"]

    @property
    def before(self) -> Tensor:
        return self._tensors("images_file", "before")["before"]

    @property
    def history(self) -> History:
        series = self._tensors("images_file", "history.")
        return {name.removeprefix("history."): values.tolist() for name, values in series.items()}

    @cached_property
    def paths(self) -> list[str]:
        return self._notes["paths"]

    @property
    def skipped(self) -> dict[str, str]:
        return self._notes["skipped"]

    @cached_property
    def seems(self) -> list[str]:
        return [self._notes["nouns"][index] for index in self._tensors("images_file", "seems")["seems"].tolist()]

    @cached_property
    def images(self) -> Images:
        return Images(self.root, self.paths)

    @property
    def root(self) -> Path:
        """Where the images were, or else where they would be had they moved together with the run."""
        root = Path(self.manifest["root"])
        moved = (self.folder.resolve() / self.manifest["root_from_here"]).resolve()
        return root if root.exists() else moved

    @torch.no_grad()
    def decide(self, embeddings: Tensor) -> Verdict:
        count, size = len(embeddings), max(64, _DECIDE_LOGITS // (len(self.labels) + 4096))
        # Allocated first: small results kept between large temporaries would fragment the heap.
        whole = Verdict(torch.empty(count, dtype=torch.int64), torch.empty(count), torch.empty(count))
        for start in range(0, count, size):
            verdict = self.head(chunk := embeddings[start : start + size].float())
            for column, part in zip(
                whole, verdict if self.taught is None else self.taught(chunk, verdict), strict=True
            ):
                column[start : start + size] = part
        return whole

    @cached_property
    def verdict(self) -> Verdict:
        """For the run's own images. One that was answered gets its answer."""
        verdict = self.decide(self.embeddings)
        for row, path in enumerate(self.paths if self.answers else ()):
            if (label := self.answered(path)) is not None:
                verdict.label[row], verdict.confidence[row], verdict.known[row] = label, 1.0, float(label != UNKNOWN)
        return verdict

    def answered(self, path: str) -> int | None:
        """The label that the user gave this image, once it has been taught."""
        if (answer := self.answers.get(path)) is None:
            return None
        if fold(answer) == UNKNOWN_LABEL:
            return UNKNOWN
        return next((index for index, name in enumerate(self.labels) if fold(name) == fold(answer)), None)

    def name(self, label: int) -> str:
        return UNKNOWN_LABEL if label == UNKNOWN else self.labels[label]

    def write_predictions(self) -> None:
        labels, confidences = self.verdict.label.tolist(), self.verdict.confidence.tolist()
        rows = (
            (path, self.name(label), round(confidence, 4), seems if label == UNKNOWN else "")
            for path, label, confidence, seems in zip(self.paths, labels, confidences, self.seems, strict=True)
        )
        write_table(self.folder / PREDICTIONS, (*PREDICTION_COLUMNS, "seems"), rows)
        write_skipped(self.folder / SKIPPED, self.skipped)

    def record_asked(self, paths: Iterable[str]) -> None:
        self._save_answers(self.answers, self.asked | set(paths))

    def record_answers(self, answers: Mapping[str, str]) -> None:
        self._save_answers(self.answers | dict(answers), self.asked | set(answers))

    def save_taught(self, module: nn.Module | None, new_names: Iterable[str]) -> None:
        """Replace what was taught before."""
        kept = {name: value for name, value in self._weights.items() if not name.startswith("taught.")}
        changes = {
            "taught": module and _describe(module),
            "taught_names": list(new_names),
            "last_taught_config": module and module.config,
            "weights_file": _write_tensors(self.folder, "weights", kept | _weights(taught=module)),
        }
        _commit(self.folder, self.manifest | changes)
        self._read()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the folder's only writer, starting from its latest state."""
        with Workspace(self.folder).lock():
            self._read()
            yield

    def _save_answers(self, answers: dict[str, str], asked: set[str]) -> None:
        _write_json(self.folder / _ANSWERS, {"answers": answers, "asked": sorted(asked)})
        self.answers, self.asked = answers, asked
        self.__dict__.pop("verdict", None)

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return json.loads(self._tensors("images_file", "notes")["notes"].numpy().tobytes())

    def _part(self, part: str) -> dict[str, Tensor]:
        prefix = f"{part}."
        return {name.removeprefix(prefix): value for name, value in self._weights.items() if name.startswith(prefix)}

    def _tensors(self, file: str, prefix: str = "") -> dict[str, Tensor]:
        with self._intact(), safe_open(self.folder / Path(self.manifest[file]).name, "pt") as opened:
            return {name: opened.get_tensor(name) for name in opened.keys() if name.startswith(prefix)}  # noqa: SIM118

    @contextmanager
    def _intact(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, SafetensorError, KeyError, TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise UotaError(f"The run in {self.folder} is damaged ({cause}); copy it again or train again.") from error


def write_skipped(path: Path, skipped: Mapping[str, str]) -> None:
    if skipped:
        write_table(path, ("path", "reason"), skipped.items())
    else:
        path.unlink(missing_ok=True)


class Workspace:
    """The hidden part of a run folder, which exists while training is unfinished."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._work = self.folder / ".unfinished"
        self.checkpoint = self._work / "checkpoint.safetensors"
        self.embedding_cache = self._work / "embeddings.sqlite"

    @contextmanager
    def lock(self) -> Iterator[None]:
        lock = FileLock(self.folder.resolve() / ".lock", timeout=0, is_singleton=True)  # re-entrant in a process
        try:
            lock.acquire()
        except Timeout as error:
            raise UotaError(f"Another uota command is writing to {self.folder}; wait for it to end.") from error
        try:
            yield
        finally:
            lock.release()

    def started_job(self) -> str | None:
        return _read_json(self._work / "job.json")["job"] if (self._work / "job.json").exists() else None

    def stored_job(self) -> str | None:
        return _read_json(self.folder / MANIFEST).get("job", "") if (self.folder / MANIFEST).exists() else None

    def foreign_files(self) -> list[str]:
        """Files that a run would replace, in a folder that has never held one."""
        if self.stored_job() is not None or self.started_job() is not None:
            return []
        names = (PREDICTIONS, SKIPPED, "report.html", "images-*.safetensors", "weights-*.safetensors")
        return [path.name for name in names for path in self.folder.glob(name)]

    def start(self, job: str) -> None:
        self.clear()
        _write_json(self._work / "job.json", {"job": job})

    def clear(self) -> None:
        (self._work / "job.json").unlink(missing_ok=True)  # first, so that what a kill leaves is never resumed
        shutil.rmtree(self._work, ignore_errors=True)


def _describe(module: nn.Module) -> dict[str, Any]:
    return {"kind": type(module).__name__, "config": module.config}


def _rebuild(description: dict[str, Any], state: dict[str, Tensor]) -> Any:
    with torch.random.fork_rng(devices=[]):
        module = _MODULES[description["kind"]](**description["config"])
    module.load_state_dict(state)
    return module.eval().requires_grad_(False)


def _weights(**modules: nn.Module | None) -> dict[str, Tensor]:
    state = nn.ModuleDict({name: module for name, module in modules.items() if module is not None}).state_dict()
    if any(value.isnan().any() for value in state.values()):
        raise UotaError("The weights became non-finite, so they were not saved; lower --learning-rate.")
    return {name: value.clone() for name, value in state.items()}  # safetensors refuses tensors that share memory


def _write_tensors(folder: Path, kind: str, tensors: dict[str, Tensor]) -> str:
    numbers = (path.stem.rpartition("-")[2] for path in folder.glob(f"{kind}-*.safetensors"))
    name = f"{kind}-{max((int(number) for number in numbers if number.isdigit()), default=0) + 1}.safetensors"
    try:
        with atomic(folder / name) as temporary:
            save_file({key: value.cpu().contiguous() for key, value in tensors.items()}, temporary)
    except SafetensorError as error:
        raise UotaError(f"{folder / name} could not be written ({error}); free some space and try again.") from error
    return name


def _commit(folder: Path, manifest: dict[str, Any]) -> None:
    _write_json(folder / MANIFEST, manifest)
    for path in folder.glob("*-*.safetensors"):
        kind, _, number = path.stem.partition("-")
        if kind in ("images", "weights") and number.isdigit() and path.name != manifest[f"{kind}_file"]:
            path.unlink()
    for path in folder.glob(".partial-*"):
        path.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UotaError(f"{path} is damaged ({error}); restore it from a copy.") from error


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")
