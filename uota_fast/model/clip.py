"""Loading open_clip weights by name or from disk, with the activation that they were trained with."""

import difflib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uota_fast.data.decode import Resize
from uota_fast.errors import UotaError

_LOCAL = "local-dir:"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# A bare weights file does not say that it needs QuickGELU, and is quietly worse without. OpenAI's are
# recognised by a digest of the image tower's last LayerNorm.
_OPENAI_DIGESTS = {"b1e545d087d2641d": "ViT-B-32", "6182a11cef73a5ee": "ViT-B-16", "9383fc6d676f4bbe": "ViT-L-14"}


@dataclass(frozen=True, eq=False)
class Clip:
    """The model itself loads on first use: predicting from a cached int8 graph needs neither it nor open_clip."""

    name: str  # with `pretrained`, loads it again from any working directory
    pretrained: str | None
    key: str  # names these weights, wherever they came from
    resize: Resize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dim: int

    @classmethod
    def from_dict(cls, facts: dict[str, Any]) -> "Clip":
        """The inverse of `dataclasses.asdict`."""
        typed: dict[str, Any] = {name: tuple(facts[name]) for name in ("mean", "std")}
        typed["resize"] = Resize(**facts["resize"])
        return cls(**facts | typed)

    @property
    def size(self) -> int:
        return self.resize.size

    @cached_property
    def model(self) -> Any:
        """open_clip's: frozen, in eval mode, fp32, on the CPU."""
        with torch.inference_mode(False):
            loaded = load_clip(self.name, self.pretrained)
        if loaded.key != self.key:
            raise UotaError(f"{self.name} is not the model that this run was trained with; pass that one as --model.")
        return loaded.model

    def tokenize(self, sentences: list[str]) -> Tensor:
        return self._tokenizer(sentences)

    @cached_property
    def _tokenizer(self) -> Callable[[list[str]], Tensor]:
        try:
            return _open_clip().get_tokenizer(self.name)
        except ImportError as error:
            raise UotaError(f"{self.name}'s tokenizer needs `pip install transformers sentencepiece`.") from error
        except OSError as error:
            raise UotaError(f"{self.name}'s tokenizer could not be downloaded; check the network.") from error


def _open_clip() -> Any:
    import open_clip  # takes seconds

    return open_clip


def _key(model: Any, preprocessing: object) -> str:
    """A digest of a sample of each tensor."""
    quick = any("QuickGELU" in type(module).__name__ for module in model.modules())
    digest = hashlib.sha256(repr((quick, preprocessing)).encode())
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.flatten()[:: weight.numel() // 256 + 1].numpy().tobytes())
    return digest.hexdigest()[:16]


class _SkipRandomInit(TorchFunctionMode):
    """Drawing weights that a checkpoint then replaces would take most of the loading time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_clip(name: str = "ViT-B-32", pretrained: str | None = None) -> Clip:
    """`name` is an open_clip model, `hf-hub:org/repo`, an open_clip folder, or a file of OpenAI's weights."""
    name, pretrained, quick_gelu = _resolve(str(name), pretrained)
    quiet = logging.root.manager.disable
    logging.disable(logging.ERROR)  # open_clip and the hub log what they then raise
    try:
        with _SkipRandomInit(), torch.random.fork_rng(devices=[]):
            model = _open_clip().create_model(name, pretrained, force_quick_gelu=quick_gelu, require_pretrained=True)
        dim = _open_clip().get_model_config(name)["embed_dim"]
    except Exception as error:
        raise _failure(name, pretrained, error) from error
    finally:
        logging.disable(quiet)
    if not hasattr(model, "visual") or not hasattr(model, "encode_text"):
        raise UotaError(f"{name} does not embed both images and text; choose a CLIP model such as ViT-B-32.")
    wanted = model.visual.preprocess_cfg
    size = wanted["size"] if isinstance(wanted["size"], int) else wanted["size"][0]
    interpolation = "bilinear" if wanted["interpolation"] == "bilinear" else "bicubic"
    resize = Resize(size, wanted["resize_mode"], interpolation)
    model.eval().requires_grad_(False)
    mean, std = tuple(wanted["mean"]), tuple(wanted["std"])
    clip = Clip(name, pretrained, _key(model, (size, resize.mode, mean, std)), resize, mean, std, dim)
    clip.__dict__["model"] = model
    return clip


def _resolve(name: str, pretrained: str | None) -> tuple[str, str | None, bool]:
    """The name and the weights as open_clip takes them, and whether to force QuickGELU."""
    if name.startswith("hf-hub:"):
        return name, None, False
    path = Path(name.removeprefix(_LOCAL)).expanduser()
    known = {model.casefold(): model for model in _open_clip().list_models()}
    architecture = known.get(name.replace("/", "-").casefold())
    if architecture is not None:
        return _resolve_weights(architecture, pretrained)
    if (path / "open_clip_config.json").is_file():
        return f"{_LOCAL}{path.absolute()}", None, False
    if path.is_file():
        if (architecture := _openai_architecture(path)) is None:
            raise UotaError(f"{path} does not say which model it is; pass --model NAME --pretrained {path}.")
        return architecture, str(path.absolute()), True
    if path.is_dir():
        raise UotaError(f"{path} has no open_clip_config.json; pass --model NAME --pretrained WEIGHTS_FILE.")
    if close := difflib.get_close_matches(name.replace("/", "-").casefold(), known, 1):
        raise UotaError(f"open_clip has no model called {name!r}; did you mean {known[close[0]]}?")
    raise UotaError(f"{name!r} is neither an open_clip model nor a path that exists; pass one such as ViT-B-32.")


def _resolve_weights(architecture: str, pretrained: str | None) -> tuple[str, str, bool]:
    tags = _open_clip().list_pretrained_tags_by_model(architecture)
    if pretrained is None:
        if not tags:
            raise UotaError(f"{architecture} has no published weights; give a file with --pretrained.")
        pretrained = "openai" if "openai" in tags else tags[0]
    if pretrained in tags:
        published = _open_clip().get_pretrained_cfg(architecture, pretrained)
        return architecture, pretrained, published.get("quick_gelu", False)
    path = Path(pretrained).expanduser()
    if not path.is_file():
        raise UotaError(
            f"{pretrained!r} is neither a file nor weights of {architecture}; use one of {', '.join(tags)}."
        )
    return architecture, str(path.absolute()), _openai_architecture(path) is not None


def _openai_architecture(path: Path) -> str | None:
    try:
        weight = _open_clip().factory.load_state_dict(str(path)).get("visual.ln_post.weight")
    except Exception as error:
        raise UotaError(f"{path} is not a file of open_clip weights; give a {', '.join(_WEIGHT_SUFFIXES)}.") from error
    if not isinstance(weight, Tensor):
        return None
    return _OPENAI_DIGESTS.get(hashlib.sha256(weight.detach().half().numpy().tobytes()).hexdigest()[:16])


def _failure(name: str, pretrained: str | None, error: Exception) -> UotaError:
    if "download" in str(error).lower() or name.startswith("hf-hub:"):
        return UotaError(
            f"The weights of {name} could not be downloaded from huggingface.co; "
            "check the name and the network, or pass a local folder as --model."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(":. ")
    return UotaError(f"{pretrained or name} could not be loaded ({cause}); check that it holds this model's weights.")
