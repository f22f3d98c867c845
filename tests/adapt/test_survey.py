import pytest
import torch

from uota_fast.adapt.survey import smooth


@pytest.mark.parametrize("seed", range(3))
def test_smoothing_repeats_the_product_with_the_links(seed):
    generator = torch.Generator().manual_seed(seed)
    links = torch.randn(30, 30, generator=generator).relu().square() / 15
    values = torch.randn(4, 30, generator=generator)
    expected = 0.7 * links @ (0.7 * links @ values.T + 0.3 * values.T) + 0.3 * values.T
    torch.testing.assert_close(smooth(links.to_sparse(), values.T, (2, 0.7)), expected)
