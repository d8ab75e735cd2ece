"""Prints the GPU kernels that a plain step would launch, for us and for mlx-lm, on a CPU.

    python tests/support/count_launches.py FOLDER...

Both take their GPU branches, and each fused operator becomes one node. Views cost nothing, and a
concatenation costs a copy for each input. Copies that make an input contiguous are not seen.
"""

import io
import json
import re
import sys
from collections import Counter
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

VIEWS = {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Transpose", "Slice", "Split"}
VIEWS |= {"Broadcast", "StopGradient", "AsStrided", "View"}
launches = Counter()


def node(shape, dtype, *inputs):
    """`Depends` stands for the kernel."""
    zeros = mx.zeros(shape, dtype)
    evaluate(zeros)
    return mx.depends([zeros], [x for x in inputs if isinstance(x, mx.array)])[0]


def metal_kernel(*_, **__):
    def call(*, inputs, output_shapes, output_dtypes, **_):
        zeros = list(map(mx.zeros, output_shapes, output_dtypes))
        evaluate(zeros)
        return mx.depends(zeros, [x for x in inputs if isinstance(x, mx.array)])

    return call


def dequantize(weight, scales, biases=None, group_size=64, *_, **__):
    return node(
        (*scales.shape[:-1], scales.shape[-1] * group_size), scales.dtype, weight, scales, biases
    )


def counting(*arrays):
    leaves = [x for _, x in tree_flatten(arrays) if isinstance(x, mx.array)]
    mx.export_to_dot(text := io.StringIO(), *leaves)
    for name, label in re.findall(r"\{ (\d+) \[label =\"(.*?)\"", text.getvalue()):
        inputs = len(re.findall(rf"-> {name}\b", text.getvalue()))
        launches[label] += 0 if label in VIEWS else inputs if label == "Concatenate" else 1
    evaluate(*arrays)


evaluate, mx.gpu, mx.metal.is_available = mx.eval, mx.cpu, lambda: True
mx.fast.metal_kernel, mx.dequantize = metal_kernel, dequantize
for name in ("rms_norm", "rope", "scaled_dot_product_attention"):
    setattr(
        mx.fast, name, lambda x, *rest, **named: node(x.shape, x.dtype, x, *rest, *named.values())
    )

from mlx_lm.generate import generate_step  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

import specdec  # noqa: E402


def a_step(decode):
    """Of a longer answer's launches, those beyond a shorter one's."""
    counts = []
    mx.eval = mx.async_eval = counting
    for tokens in (2, 4, 8):  # the first warms up
        launches.clear()
        decode(tokens)
        counts.append(Counter(launches))
    mx.eval = evaluate
    return {name: count / 4 for name, count in (counts[2] - counts[1]).items()}


def compare(folder):
    model, target = load_model(Path(folder))[0], specdec.load_target(folder, kernels="stock")
    return {
        "ours": a_step(lambda n: specdec.generate(target, [1, 2], max_tokens=n, end_tokens=())),
        "mlx-lm": a_step(lambda n: list(generate_step(mx.array([1, 2]), model, max_tokens=n))),
    }


if __name__ == "__main__":
    mx.set_wired_limit = lambda limit: 0
    mx.device_info = lambda *_: {"max_recommended_working_set_size": 1 << 40}
    print(json.dumps({Path(folder).name: compare(folder) for folder in sys.argv[1:]}))
