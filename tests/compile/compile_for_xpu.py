"""Run under Intel's Triton: compiles the launchers to SPIR-V, and prints what each kernel holds."""

import json
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mxfp8_kernels import fused_moe, grouped_gemm, linear
from mxfp8_kernels.backends.registry import select
from mxfp8_kernels.core import device
from mxfp8_kernels.ops.packing import allocate
from support.meta_weights import formats_on

META = torch.device("meta")
PROPERTIES = {
    "sub_group_sizes": [16, 32],
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_subgroup_2d_block_io": True,
    "has_bfloat16_conversions": True,
}


def tokens(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def attribute_of_constant(constant, name):
    value = getattr(vars(constant).get("value"), name)
    return value if callable(value) else tl.constexpr(value)


def main():
    gpu, kernels, run = device.imagine("xpu"), [], JITFunction.run
    # Its helper only names the chip that is present, and takes Intel's C++ compiler to build.
    helper = SimpleNamespace(parse_device_arch=lambda _: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: helper
    # The build on PyPI is older than the Triton that we ask for, whose constants have attributes.
    tl.constexpr.__getattr__ = attribute_of_constant
    device.describe = lambda _: gpu
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("xpu", PROPERTIES, 16),
        )
    )
    JITFunction.run = lambda self, *args, grid, warmup, **options: kernels.append(
        run(self, *args, grid=grid, warmup=True, **options)
    )
    for weight, dtype in formats_on(META):
        for rows in (8, 2000):
            counts, bias = tokens(4, dtype=torch.int32), tokens(4, 256)
            grouped_gemm(tokens(rows, 2880, dtype=dtype), weight, counts, bias)
    dense, *experts = (
        allocate(shape, select(gpu, "auto", "auto"), META)
        for shape in [(256, 2048), (8, 512, 2048), (8, 2048, 256)]
    )
    for rows, activation in [(3, "gelu"), (2000, "silu")]:
        linear(tokens(rows, 2048), dense)
        choices = tokens(rows, 2, dtype=torch.float32), tokens(rows, 2, dtype=torch.int32)
        fused_moe(tokens(rows, 2048), *experts, *choices, activation=activation)
    facts = [
        (k.name, len(k.asm["spv"]), k.metadata.shared, "#triton_intel_gpu.dpas" in k.asm["ttgir"])
        for k in kernels
    ]
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
