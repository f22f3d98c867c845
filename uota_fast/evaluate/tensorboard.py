"""A run's curves for TensorBoard."""

from importlib.util import find_spec

from uota_fast.errors import UotaError
from uota_fast.run import Run


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UotaError("--tensorboard needs the tensorboard package; run `pip install tensorboard`.")


def write_curves(run: Run) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=0) as writer:
        for name, values in run.history.items():
            for step, value in enumerate(values):
                writer.add_scalar(name, value, step)
