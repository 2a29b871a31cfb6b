"""The C ABI between Python and the CUDA libraries: the fields of each launch struct.

A launch passes one struct, which Python packs with a single `struct.pack` call. From each
declaration here come both that call's format and `<name>.abi.inc`, a file of static_asserts that
the CUDA source includes after its definition of the struct. A build therefore fails if the two
sides differ in any field's name, type or position. The generated file is one of the build's
sources, so it is part of the cache key.
"""

import struct
from itertools import groupby

# A `Gate` is given as the bytes that `GATE.pack` returns, and is aligned like a pointer.
_CODES = {"int": "i", "int64_t": "q", "float": "f", "cudaStream_t": "P", "Gate": "0P32s"}


class LaunchStruct:
    """A C struct, given as its fields' names and C types in order. `pack` takes their values."""

    def __init__(self, name: str, /, **fields: str) -> None:
        self.name, self.fields = name, fields
        self._codes = ["P" if kind[-1] == "*" else _CODES[kind] for kind in fields.values()]
        # `struct` packs "8P" faster than "PPPPPPPP".
        counted = ((code, len(list(run))) for code, run in groupby(self._codes))
        runs = "".join(f"{count}{code}" if count > 1 else code for code, count in counted)
        # A count of 0 only aligns. C pads a struct's end to its widest field, here a pointer.
        self.layout = struct.Struct(f"{runs}0P")
        self.pack = self.layout.pack

    def checks(self) -> dict[str, str]:
        """The generated file's name and text, in the form that `jit.build` takes."""
        conditions = [(f"sizeof({self.name}) == {self.layout.size}", "its size")]
        for index, (field, kind) in enumerate(self.fields.items()):
            end = struct.calcsize("".join(self._codes[: index + 1]))
            offset = end - struct.calcsize(self._codes[index])
            conditions += [
                (f"offsetof({self.name}, {field}) == {offset}", f"the offset of {field}"),
                (f"std::is_same_v<decltype({self.name}::{field}), {kind}>", f"the type of {field}"),
            ]
        lines = [
            f'static_assert({condition}, "{self.name} differs from abi.py in {what}");'
            for condition, what in conditions
        ]
        # A structured binding must name every field, so it catches one added inside the padding.
        binding = f"[[maybe_unused]] const auto& [{', '.join(self.fields)}] = call;"
        lines.append(f"inline void check_field_count(const {self.name}& call) {{ {binding} }}")
        return {f"{self.name}.abi.inc": "\n".join(lines) + "\n"}


GATE = LaunchStruct(
    "Gate",
    kind="int",
    linear="float",
    cubic="float",
    gate_limit="float",
    result_limit="float",
    up_limit="float",
    up_offset="float",
)

DENSE = LaunchStruct(
    "DenseCall",
    x="void*",
    x_scales="void*",
    w="void*",
    w_scales="void*",
    bias="void*",
    out="Half*",
    out_rest="Half*",
    stream="cudaStream_t",
    gate="Gate",
    m="int",
    n="int",
    k="int",
    cut="int",
    device="int",
    sm_count="int",
    max_accumulation="int",
    # The fields of `HopperTile`, in its order.
    groups="int",
    width="int",
    tokens_as_a="int",
    stages="int",
    split_k="int",
    cluster_n="int",
    cluster_m="int",
    passes="int",
    ctas_per_sm="int",
    lookahead="int",
)

GROUPED = LaunchStruct(
    "GroupedCall",
    x="void*",
    x_scales="void*",
    w="void*",
    w_scales="void*",
    bias="void*",
    out="void*",
    routes="void*",
    gather="void*",
    stream="cudaStream_t",
    gate="Gate",
    rows="int",
    experts="int",
    n="int",
    k="int",
    id_bytes="int",
    repeat="int",
    routed_earlier="int",
    masked_rows="int",
    device="int",
    sm_count="int",
    max_accumulation="int",
    # The fields of `GroupedTile`, in its order.
    groups="int",
    slabs="int",
    widest="int",
    capacity="int",
    shared_kib="int",
    ctas_per_sm="int",
    prefetch_mib="int",
    cluster="int",
)

ROWS = LaunchStruct(
    "RowsCall",
    x="const uint4*",
    residual="uint4*",
    weight="const uint4*",
    normalized="uint4*",
    values="uint2*",
    scales="float*",
    stream="cudaStream_t",
    stride="int64_t",
    rows="int",
    k="int",
    device="int",
    epsilon="float",
    offset="float",
)

ROUTE = LaunchStruct(
    "RouteCall",
    ids="const void*",
    ends="int*",
    tokens="int*",
    rows="int*",
    stream="cudaStream_t",
    pairs="int",
    top_k="int",
    experts="int",
    id_bytes="int",
    device="int",
)

GEMV = LaunchStruct(
    "GemvCall",
    x="const uint4*",
    residual="const uint4*",
    norm_weight="const uint4*",
    sum="uint4*",
    w="const void*",
    w_scales="const void*",
    bias="const Half*",
    out="Half*",
    stream="cudaStream_t",
    gate="Gate",
    stride="int64_t",
    m="int",
    n="int",
    k="int",
    block_scaled="int",
    device="int",
    sm_count="int",
    epsilon="float",
    offset="float",
)

EXPERTS = LaunchStruct(
    "ExpertsCall",
    x="const uint4*",
    w13="const void*",
    w13_scales="const void*",
    w2="const void*",
    w2_scales="const void*",
    ids="const void*",
    weights="const float*",
    hidden="Half*",
    out="Half*",
    stream="cudaStream_t",
    gate="Gate",
    stride="int64_t",
    tokens="int",
    top_k="int",
    experts="int",
    width="int",
    inner="int",
    id_bytes="int",
    block_scaled="int",
    device="int",
    sm_count="int",
    scale="float",
)

ROUTER = LaunchStruct(
    "RouterCall",
    x="const uint4*",
    residual="const uint4*",
    norm_weight="const uint4*",
    sum="uint4*",
    normalized="uint4*",
    values="uint2*",
    scales="float*",
    w="const void*",
    bias="const float*",
    logits="void*",
    weights="float*",
    ids="int*",
    stream="cudaStream_t",
    stride="int64_t",
    m="int",
    experts="int",
    k="int",
    per_cluster="int",
    cluster="int",
    float_weights="int",
    float_logits="int",
    top_k="int",
    sigmoid="int",
    renormalize="int",
    groups="int",
    top_groups="int",
    shared_experts="int",
    device="int",
    epsilon="float",
    offset="float",
    scale="float",
    shared_weight="float",
)

COLLECTIVE = LaunchStruct(
    "CollectiveCall",
    x="const uint8_t*",
    x_scales="const uint8_t*",
    w="const uint8_t*",
    w_scales="const uint8_t*",
    ends="const int*",
    gather="const int*",
    out="Half*",
    workspace="uint8_t*",
    sizes="int64_t*",
    stream="cudaStream_t",
    rows="int",
    experts="int",
    n="int",
    k="int",
    width="int",
    device="int",
    sm_count="int",
)
