"""AUAN's source classifier and domain discriminator, on frozen features."""

from torch import Tensor, nn

BOTTLENECK = 256
HIDDEN = 1024
LEAST_OUTPUTS = 20
GAIN = 12.0  # the length given to unit features, at which the paper's learning rate needs only a few hundred steps


class TransferNetwork(nn.Module):
    """G_c and G_d over their shared bottleneck. Takes centred unit features."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.bottleneck = nn.Linear(dim, BOTTLENECK)
        self.classes = classes
        # With two classes max p never falls below 0.5, and nothing could be rejected. Spare outputs make room.
        self.classifier = nn.Linear(BOTTLENECK, max(classes, LEAST_OUTPUTS))
        self.discriminator = nn.Sequential(
            *(nn.Linear(BOTTLENECK, HIDDEN), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Dropout()),
            nn.Linear(HIDDEN, 1),
        )

    def hidden(self, features: Tensor) -> Tensor:
        return self.bottleneck(GAIN * features)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities of the source classes [N, K] and the transfer score [N]."""
        hidden = self.hidden(features)
        probabilities = self.classifier(hidden).softmax(1)[:, : self.classes]
        return probabilities, transfer_score(probabilities, self.discriminator(hidden)[:, 0])


def transfer_score(probabilities: Tensor, source_logit: Tensor) -> Tensor:
    """w_t, in [0, 2]: high where an image is confidently classified and looks like the source."""
    return probabilities.amax(1) + source_logit.sigmoid()
