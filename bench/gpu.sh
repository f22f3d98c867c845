#!/bin/sh
# Everything that needs a GPU: bench/gpu.sh DATA, after UOTA_CUDA=on pip install -e ".[dev,peers]"
set -eux
data=$(realpath "$1")
cd "$(dirname "$0")/.."
python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
python -m pytest
python -m pytest bench/ops
# The better of the two should be the GPU's default (Settings.with_defaults).
for adapter in blocks head; do
    python -m bench.default_command "$data" -- --adapter $adapter
done
bench/model/gpu.sh "$data"
