"""Everything that a serving adapter may import, beyond the public names of `mxfp8_kernels`.

These names may change between releases. Importing this module builds and loads no kernel.
"""

from mxfp8_kernels import reference
from mxfp8_kernels.backends.base import KINDS, Backend, Gemv
from mxfp8_kernels.backends.builds import failed_builds
from mxfp8_kernels.backends.registry import (
    BACKENDS,
    Plan,
    default_compute,
    flag_values,
    implied_compute,
    library_backend,
    plan_for_other_formats,
    resolve,
    runs_other_formats,
    select,
    serving_backend,
    unfolded,
)
from mxfp8_kernels.core import device
from mxfp8_kernels.core.contexts import never_compiled
from mxfp8_kernels.core.layouts import Rows, elements_per_item, layout_of
from mxfp8_kernels.core.operands import (
    SWIGLU,
    Activation,
    Experts,
    KvSlots,
    Norm,
    Operand,
    Rotary,
    Routed,
    Router,
    TopK,
)
from mxfp8_kernels.core.packed import (
    MXFP4,
    MXFP8,
    WeightFormat,
    as_factors,
    dequantize_rows,
    layout_for,
    read_rows,
    write_rows,
)
from mxfp8_kernels.cuda.loading import current_stream
from mxfp8_kernels.cuda.toolchain import BuildError, find_headers, find_nvcc
from mxfp8_kernels.formats import (
    ACTIVATIONS,
    BLOCK,
    COMPUTE_MODES,
    E4M3,
    E4M3_MAX,
    E8M0_NAN,
    FLOAT_DTYPES,
    LONGEST_NORMALIZED_ROW,
    ROUNDINGS,
    decode_scales,
)
from mxfp8_kernels.host import self_check, warm_up
from mxfp8_kernels.host.libraries import build_libraries
from mxfp8_kernels.ops import folding, training
from mxfp8_kernels.ops.moe import moe_forward, why_not_in_steps
from mxfp8_kernels.ops.moe_lora import Adapters, moe_forward_with_lora
from mxfp8_kernels.ops.moe_masked import masked_experts
from mxfp8_kernels.ops.packing import allocate, check_finite, encode_rows
from mxfp8_kernels.ops.rotary import rotate
from mxfp8_kernels.ops.weight_only import check_four_bit
from mxfp8_kernels.tiles import tables
from mxfp8_kernels.tiles.selection import use_tables

__all__ = [  # noqa: RUF022 (grouped by subject)
    # Number formats
    "ACTIVATIONS",
    "BLOCK",
    "COMPUTE_MODES",
    "E4M3",
    "E4M3_MAX",
    "E8M0_NAN",
    "FLOAT_DTYPES",
    "MXFP4",
    "MXFP8",
    "ROUNDINGS",
    "WeightFormat",
    "decode_scales",
    "elements_per_item",
    "reference",
    # Choosing a backend
    "BACKENDS",
    "Backend",
    "KINDS",
    "Plan",
    "default_compute",
    "device",
    "flag_values",
    "implied_compute",
    "library_backend",
    "plan_for_other_formats",
    "resolve",
    "runs_other_formats",
    "select",
    "serving_backend",
    "unfolded",
    # Storing weights, and rewriting their rows in place
    "Rows",
    "allocate",
    "check_finite",
    "check_four_bit",
    "as_factors",
    "dequantize_rows",
    "encode_rows",
    "folding",
    "layout_for",
    "layout_of",
    "read_rows",
    "write_rows",
    # Running layers
    "Activation",
    "Experts",
    "Gemv",
    "KvSlots",
    "LONGEST_NORMALIZED_ROW",
    "Norm",
    "Operand",
    "Rotary",
    "Routed",
    "Router",
    "SWIGLU",
    "TopK",
    "current_stream",
    "moe_forward",
    "moe_forward_with_lora",
    "why_not_in_steps",
    "masked_experts",
    "Adapters",
    "never_compiled",
    "rotate",
    "training",
    # Start-up
    "BuildError",
    "build_libraries",
    "failed_builds",
    "find_headers",
    "find_nvcc",
    "self_check",
    "tables",
    "use_tables",
    "warm_up",
]
