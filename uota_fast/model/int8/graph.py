"""Write a folded ViT as an ONNX graph of standard operators: uint8 images in, unit embeddings out.

Every scale is a constant or belongs to one token, so an image's embedding does not depend on its batch.
"""

import math
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from uota_fast.model.folded import Affine, FoldedBlock, FoldedViT
from uota_fast.model.int8.quantise import quantise, rotate, rotate_stream

OPSET = 20
IR_VERSION = 10
NORMALISED_STEP = 1 / 32  # a rotated, normalised token is close to a standard normal; this clips at 4 sigma
HIDDEN_GROUP = 32  # the MLP's activations are rotated at run time, which costs in proportion to this
ZERO = np.uint8(128)


def build_graph(vit: FoldedViT, adapters: nn.ModuleList | None) -> onnx.ModelProto:
    with torch.no_grad():
        writer = _ViTWriter(vit)
        x = writer.embed_patches("images")
        for index, block in enumerate(vit.blocks()):
            x = writer.block(x, block, class_token_only=index == vit.depth - 1)
            if adapters is not None:
                x = writer.adapter(x, adapters[index])
        features = writer.float_linear(writer.normalise(x), _reading(vit.project))
    writer.graph.node.append(helper.make_node("LpNormalization", [features], ["embeddings"], axis=1))
    size = vit.grid * vit.patch_size
    writer.graph.input.append(helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", size, size, 3]))
    writer.graph.output.append(
        helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, ["batch", len(vit.project.bias)])
    )
    helper.set_model_props(writer.model, {"tokens": str(vit.tokens)})
    return writer.model


def _reading(affine: Affine) -> Affine:
    """The same map for inputs from the rotated residual stream."""
    return Affine(rotate_stream(affine.weight), affine.bias)


def _writing(affine: Affine) -> Affine:
    """The same map with outputs for the rotated residual stream."""
    return Affine(rotate_stream(affine.weight.T).T, rotate_stream(affine.bias))


class _ViTWriter:
    """Methods take and return the names of graph values. Tokens are rows: [images x tokens, channels]."""

    def __init__(self, vit: FoldedViT) -> None:
        self.vit = vit
        self.head_width = vit.width // vit.heads
        self.model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        self.graph = self.model.graph
        self.graph.name = "tower"

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node; an input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"{kind}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        if isinstance(value, Tensor):
            value = value.detach().cpu().contiguous().numpy()
        name = f"constant_{len(self.graph.initializer)}"
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def embed_patches(self, images: str) -> str:
        vit, side = self.vit, self.vit.patch_size
        patches = self.op("Reshape", images, [-1, vit.grid, side, vit.grid, 3 * side])
        patches = self.op("Transpose", patches, perm=[0, 1, 3, 2, 4])
        patches = self.op("Cast", self.op("Reshape", patches, [-1, vit.grid**2, 3 * side**2]), to=TensorProto.FLOAT)
        x = self.op("MatMul", self.op("Sub", patches, 255 * vit.mean.repeat(side**2)), vit.patch.T / 255)
        x = self.op("Add", self.op("Pad", x, [0, 1, 0, 0, 0, 0]), vit.position)
        x = self.op("LayerNormalization", self.op("Reshape", x, [-1, vit.width]), vit.gain, vit.shift, epsilon=vit.eps)
        return self.op("MatMul", x, rotate_stream(torch.eye(vit.width)))

    def block(self, x: str, block: FoldedBlock, class_token_only: bool) -> str:
        width = self.vit.width
        query, key, value = (_reading(block.qkv.rows(start, start + width)) for start in (0, width, 2 * width))
        query = Affine(*(part / math.sqrt(self.head_width) for part in query))
        # Each head's values are rotated too, and the output projection turns them back.
        value = Affine(rotate(value.weight.T, self.head_width).T, rotate(value.bias, self.head_width))
        out = Affine(rotate(block.out.weight, self.head_width), block.out.bias)

        asking = tokens = self.quantise_normalised(x)
        if class_token_only:
            x, asking = self.class_tokens(x), self.class_tokens(tokens)
        attended = self.attention(
            self.int8_linear(asking, query),
            self.int8_linear(tokens, key),
            self.int8_linear(tokens, value),
            queries=1 if class_token_only else self.vit.tokens,
        )
        x = self.op("Add", x, self.scaled_linear(attended, _writing(out)))
        return self.op("Add", x, self.mlp(x, block))

    def attention(self, query: str, key: str, value: str, queries: int) -> str:
        def by_head(x: str, tokens: int, order: list[int]) -> str:
            return self.op(
                "Transpose", self.op("Reshape", x, [-1, tokens, self.vit.heads, self.head_width]), perm=order
            )

        scores = self.op("MatMul", by_head(query, queries, [0, 2, 1, 3]), by_head(key, self.vit.tokens, [0, 2, 3, 1]))
        mixed = self.op("MatMul", self.op("Softmax", scores), by_head(value, self.vit.tokens, [0, 2, 1, 3]))
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [-1, self.vit.width])

    def mlp(self, x: str, block: FoldedBlock) -> str:
        hidden = self.int8_linear(self.quantise_normalised(x), _reading(block.expand))
        if self.vit.quick_gelu:
            hidden = self.op("Mul", hidden, self.op("Sigmoid", self.op("Mul", hidden, 1.702)))
        else:
            hidden = self.op("Gelu", hidden)
        width = len(block.expand.bias)
        group = math.gcd(width, HIDDEN_GROUP)
        hidden = self.op("MatMul", self.op("Reshape", hidden, [-1, group]), rotate(torch.eye(group), group))
        contract = Affine(rotate(block.contract.weight, group), block.contract.bias)
        return self.scaled_linear(self.op("Reshape", hidden, [-1, width]), _writing(contract))

    def adapter(self, x: str, adapter: Any) -> str:
        down, up = (Affine(layer.weight.cpu(), layer.bias.cpu()) for layer in (adapter.down, adapter.up))
        hidden = self.op("Gelu", self.float_linear(x, _reading(down)))
        return self.op("Add", x, self.float_linear(hidden, _writing(up)))

    def class_tokens(self, x: str) -> str:
        return self.op("Gather", self.op("Reshape", x, [-1, self.vit.tokens, self.vit.width]), 0, axis=1)

    def normalise(self, x: str) -> str:
        return self.op("LayerNormalization", x, torch.ones(self.vit.width), epsilon=self.vit.eps)

    def quantise_normalised(self, x: str) -> str:
        return self.op("QuantizeLinear", self.normalise(x), NORMALISED_STEP, ZERO)

    def float_linear(self, x: str, affine: Affine) -> str:
        return self.op("Add", self.op("MatMul", x, affine.weight.T), affine.bias)

    def int8_linear(self, quantised: str, affine: Affine, row_scale: str | None = None) -> str:
        weight, scale = quantise(affine.weight)
        y = self.op("Cast", self.op("MatMulInteger", quantised, weight.T, ZERO), to=TensorProto.FLOAT)
        if row_scale is None:
            y = self.op("Mul", y, scale * NORMALISED_STEP)
        else:
            y = self.op("Mul", self.op("Mul", y, scale / 127), row_scale)
        return self.op("Add", y, affine.bias)

    def scaled_linear(self, x: str, affine: Affine) -> str:
        """For inputs of unknown range: each token is scaled by its own largest value."""
        lowest = self.op("Neg", self.op("ReduceMin", x, [1]))
        largest = self.op("Max", self.op("ReduceMax", x, [1]), lowest, 1e-20)
        quantised = self.op("QuantizeLinear", self.op("Mul", x, self.op("Reciprocal", largest)), 1 / 127, ZERO)
        return self.int8_linear(quantised, affine, largest)
