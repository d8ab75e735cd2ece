"""Runs Metal kernels on Linux: the source that MLX generates for them, compiled as C++.

It finds wrong results, reads and writes out of bounds, races between SIMD groups, and threads that
part ways at a SIMD call or a barrier. It cannot show speed, limits on registers, the bits of
Apple's `exp` and `simd_sum`, or code that only Apple's compiler refuses.
"""

import ctypes
import functools
import mmap
import re
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

metal_kernel = mx.fast.metal_kernel
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wno-attributes", "-ffp-contract=off"]
FLAGS += ["-fsingle-precision-constant", "-include", str(Path(__file__).with_suffix(".h"))]
FAULTS = [None, "lanes part ways at a SIMD call", "threads part ways at a barrier"]
MAX_THREADS = 256


class KernelFault(Exception):
    pass


def emulated_kernel(*arguments, **options):
    """Stands in for `mx.fast.metal_kernel`. It runs at once."""
    kernel = metal_kernel(*arguments, **options)

    def call(*, inputs, grid, threadgroup, output_shapes, output_dtypes, template=()):
        width = threadgroup[0]
        if threadgroup[1:] != (1, 1) or width > MAX_THREADS or width % 32 or grid[0] % width:
            raise KernelFault(f"a group of {threadgroup} does not suit the grid {grid}")
        outputs = {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
        launch = functools.partial(kernel, grid=grid, threadgroup=threadgroup, template=template)
        mx.eval(inputs)
        library = _compile(_generated_source(functools.partial(launch, **outputs), inputs))
        forwards, backwards = (
            _run(library, inputs, grid, width, order, output_shapes, output_dtypes)
            for order in (0, 1)
        )
        if not all(
            mx.array_equal(a, b, equal_nan=True) for a, b in zip(forwards, backwards, strict=True)
        ):
            raise KernelFault("the result depends on the order of the SIMD groups")
        return forwards

    return call


def _generated_source(launch, inputs):
    """Without Metal, a kernel can be called only while a function is being exported."""
    records = []
    mx.export_function(records.append, lambda *own: launch(inputs=list(own)), *inputs)
    return next(own["arguments"][1] for own in records if own.get("name") == "CustomKernel")


@functools.cache
def _compile(source):
    source, _, last_line = source.rstrip().rpartition("\n")
    instance = re.search(r"decltype\((.*)\) ", last_line)[1]
    arguments = []
    for declared, attribute in re.findall(r"^  (.*) \w+ \[\[(.*?)\]\](?:,|\) \{)$", source, re.M):
        if buffer := re.fullmatch(r"buffer\((\d+)\)", attribute):
            pointer = f"({declared[:-1]}*)buffers[{buffer[1]}]"
            arguments.append(f"*{pointer}" if declared.endswith("&") else pointer)
        else:
            arguments.append(f"emulator::current->{attribute}")
    shared = r"static \1 \2\3; emulator::spoil(\2, sizeof \2);"
    source = re.sub(r"\bthreadgroup (\w+) (\w+)(\[.*?\]);", shared, source)
    source += f"""
extern "C" int run(void** buffers, uint x, uint y, uint z, uint width, int backwards) {{
  emulator::kernel = [=] {{ {instance}({", ".join(arguments)}); }};
  return emulator::dispatch({{x, y, z}}, width, backwards);
}}"""
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS, "-x", "c++", "-", "-o", f"{folder}/kernel.so"]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return ctypes.CDLL(f"{folder}/kernel.so")


def _run(library, inputs, grid, width, backwards, shapes, dtypes):
    """A buffer ends at a guard page in one order, and starts at one in the other."""
    garbage = [mx.full(shape, mx.nan, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    buffers = [_guarded(array, at_the_end=not backwards) for array in [*inputs, *garbage]]
    pointers = (ctypes.c_void_p * len(buffers))(*(own.ctypes.data for own in buffers))
    if fault := FAULTS[library.run(pointers, *grid, width, backwards)]:
        raise KernelFault(fault)
    pairs = zip(buffers[len(inputs) :], garbage, strict=True)
    return [mx.array(own).view(like.dtype).reshape(like.shape) for own, like in pairs]


def _guarded(array, at_the_end):
    data, page = np.asarray(mx.contiguous(array.flatten()).view(mx.uint8)), mmap.PAGESIZE
    size = -(-len(data) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0)
    first = page + (size - len(data) if at_the_end else 0)
    memory[first : first + len(data)] = data
    return memory[first : first + len(data)]
