"""`uota info`."""

from importlib.metadata import version

from uota_fast import __version__
from uota_fast.cli.common import Result, command


@command(short_help="Say which backends work here.")
def info() -> Result:
    """Say which backends work here, and why the others do not."""
    import torch

    from uota_fast.ops import backend_status
    from uota_fast.storage import cache_dir

    versions = {"uota_fast": __version__} | {name: version(name) for name in ("torch", "open_clip_torch")}
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backends = backend_status()
    width = max(map(len, backends))
    lines = [
        ", ".join(f"{name} {number}" for name, number in versions.items()),
        f"GPUs: {', '.join(gpus) or 'none'}; CPU threads: {torch.get_num_threads()}",
        f"Cache: {cache_dir()}",
        "Backends:",
        *(f"  {name:<{width}}  {'works' if why is None else f'no: {why}'}" for name, why in backends.items()),
    ]
    status = {name: {"works": why is None, "why_not": why} for name, why in backends.items()}
    return Result({"versions": versions, "gpus": gpus, "cache": cache_dir(), "backends": status}, "\n".join(lines))
