#!/bin/sh
# Test the fused engine on this GPU, then measure every GPU target: bench/model/gpu.sh DATA
set -eux
data=$(realpath "$1")
cd "$(dirname "$0")/../.."
python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
python -m pytest tests/model/test_fused.py tests/model/test_gpu.py
python -m bench.model.step --profile
python -m bench.model.kernels
python -m bench.model.feed "$data/office31/amazon" --engine fused --precision fp8
for engine in plain fused; do
    python -m bench.model.commands "$data" --sizes 1836 50 50000 --engine $engine
done
python -m bench.model.precision "$data" --precisions bf16 --engine plain
python -m bench.model.precision "$data" --precisions bf16 fp8 --engine fused
