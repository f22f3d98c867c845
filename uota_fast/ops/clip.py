"""A replacement for open_clip's ClipLoss."""

from torch import Tensor, nn

from uota_fast.ops import checks
from uota_fast.ops.distributed import Gradient, gather
from uota_fast.ops.functional import paired_loss
from uota_fast.ops.reference import Scalar


class ClipLoss(nn.Module):
    """open_clip.ClipLoss's arguments, values and gradients. Like it, this takes the features as they are."""

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,  # No labels are ever built, so there is nothing to cache.
        rank: int = 0,
        world_size: int = 1,
        use_horovod: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if use_horovod:
            raise ValueError("use_horovod is not supported: use torch.distributed.")
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must lie from 0 to {world_size - 1}, not be {rank}.")
        self.local_loss, self.gather_with_grad = local_loss, gather_with_grad
        self.rank, self.world_size, self.backend = rank, world_size, backend

    def forward(
        self,
        image_features: Tensor,  # [B, D]
        text_features: Tensor,  # [B, D]
        logit_scale: Scalar,
        logit_bias: Scalar | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        checks.embeddings("image_features", image_features)
        checks.embeddings("text_features", text_features, image_features)
        checks.same_rows("text_features", text_features, image_features)
        loss = self._loss(image_features, text_features, checks.scalar("logit_scale", logit_scale, image_features))
        if isinstance(logit_bias, Tensor):
            # A softmax ignores a shift, but DDP expects a gradient for every parameter.
            loss = loss + 0 * checks.scalar("logit_bias", logit_bias, image_features)
        return {"contrastive_loss": loss} if output_dict else loss

    def _loss(self, image: Tensor, text: Tensor, scale: Scalar) -> Tensor:
        if self.world_size == 1:
            return paired_loss(image, text, scale, False, True, 0, self.backend)
        if not self.local_loss:
            gradient: Gradient = "repeated" if self.gather_with_grad else "own"
            return paired_loss(gather(image, gradient), gather(text, gradient), scale, False, True, 0, self.backend)
        images, texts = (gather(x if self.gather_with_grad else x.detach(), "summed") for x in (image, text))
        offset = self.rank * image.shape[0]
        per_image = paired_loss(image, texts, scale, False, False, offset, self.backend)
        return (per_image + paired_loss(text, images, scale, False, False, offset, self.backend)) / 2
