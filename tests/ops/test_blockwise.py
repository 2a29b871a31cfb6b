"""The grouped GEMM of block FP8."""

import pytest
import torch

from mxfp8_kernels.core import device
from mxfp8_kernels.cuda.cutlass import blockwise
from mxfp8_kernels.ops.blockwise import blockwise_grouped_gemm
from support.numerics import worst_row_error
from support.scaled import EDGES, blockwise_case
from support.targets import DEVICE, INTERPRETED, ON_GPU

GPU = device.describe(DEVICE)
pytestmark = pytest.mark.skipif(
    INTERPRETED or bool(ON_GPU and blockwise.why_not(GPU, None)), reason="no kernel for this device"
)


def on_device(counts, dtype=torch.int64):
    return torch.tensor(counts, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        *((EDGES * (experts // 8), 256, 256) for experts in (8, 16, 32, 64, 128)),
        ([1], 128, 128),
        ([0, 2, 1] * 99, 128, 384),
        ([130, 7], 384, 9728),
        ([3, 0, 200], 200, 640),
        ([5], 8, 128),
    ],
)
def test_the_result_is_right_and_repeats(counts, n, k, dtype):
    if ON_GPU and (reason := blockwise.why_not(GPU, (n, k))):
        pytest.skip(reason)
    x, weight, want = blockwise_case(counts, n, k, DEVICE)
    y = blockwise_grouped_gemm(*x, *weight, on_device(counts), dtype)
    assert y.dtype == dtype and worst_row_error(y, want) <= 5e-3
    for _ in range(10 if ON_GPU else 1):
        assert torch.equal(y, blockwise_grouped_gemm(*x, *weight, on_device(counts), dtype))


def test_strides_and_addresses_do_not_matter():
    counts = [3, 0, 130]
    x, weight, _ = blockwise_case(counts, 256, 384, DEVICE)
    (values, scales), _, _ = blockwise_case(counts, 256, 384, DEVICE, column_major=True)
    assert scales.stride() == (1, 133)
    shifted = values.new_empty(values.numel() + 1)[1:].view_as(values).copy_(values)
    transposed = [part.mT.contiguous().mT for part in weight]
    y = blockwise_grouped_gemm(shifted, scales, *transposed, on_device(counts, torch.int32))
    assert torch.equal(y, blockwise_grouped_gemm(*x, *weight, on_device(counts)))


@pytest.mark.parametrize(("counts", "spare"), [([2, 0, 129], 4), ([0, 0], 3), ([0, 0], 0)])
def test_rows_of_no_expert_are_zero(counts, spare):
    x, weight, want = blockwise_case(counts, 128, 256, DEVICE, spare=spare)
    y = blockwise_grouped_gemm(*x, *weight, on_device(counts))
    assert y.shape == (len(want) + spare, 128) and not y[len(want) :].any()
    assert worst_row_error(y[: len(want)], want) <= 5e-3


def test_a_nan_stays_in_its_row():
    x, weight, _ = blockwise_case([2, 3], 128, 256, DEVICE)
    x[1][2, 1] = torch.nan
    y = blockwise_grouped_gemm(*x, *weight, on_device([2, 3]))
    assert y.isnan().sum(1).tolist() == [0, 0, 128, 0, 0]


@pytest.mark.parametrize("counts", [[3, 3, 0], [-1, 2, 4], [(1 << 63) - 1, (1 << 63) - 1, 3]])
def test_bad_counts_are_never_silent(counts):
    x, weight, _ = blockwise_case([2, 3, 0], 128, 128, DEVICE)
    if ON_GPU:
        assert blockwise_grouped_gemm(*x, *weight, on_device(counts)).isnan().all()
    else:
        with pytest.raises(ValueError, match="does not fit 5 rows"):
            blockwise_grouped_gemm(*x, *weight, on_device(counts))


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda values: values.bfloat16(), "values must be .5, 256. of torch.float8_e4m3fn"),
        (0, lambda values: values[:, :128], "values must be .5, 256."),
        (0, lambda values: values[None], "values must be .M, K."),
        (1, lambda scales: scales.t(), "scales must be .5, 2."),
        (2, lambda weights: weights[..., :160], "K a multiple of 128"),
        (2, lambda weights: weights[:0], "not empty"),
        (2, lambda weights: weights.to("meta"), "weights must be .* on meta"),
        (3, lambda scales: scales.half(), "weight_scales must be .2, 1, 2. of torch.float32"),
        (4, lambda counts: counts[:1], "rows_per_expert must be .2."),
        (5, lambda _: torch.float32, "out_dtype must be"),
    ],
)
def test_bad_arguments_are_named(index, spoil, message):
    x, weight, _ = blockwise_case([2, 3], 128, 256, DEVICE)
    arguments = [*x, *weight, on_device([2, 3]), torch.bfloat16]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=message):
        blockwise_grouped_gemm(*arguments)


def test_another_device_is_refused():
    x, weight, _ = blockwise_case([2, 3], 128, 128)
    with pytest.raises(ValueError, match="cannot run on META: it needs SM90, SM100"):
        blockwise_grouped_gemm(*(part.to("meta") for part in (*x, *weight, torch.tensor([2, 3]))))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_graph_replays_with_other_counts():
    x, weight, _ = blockwise_case(EDGES, 256, 256, DEVICE)
    counts, graph = on_device(EDGES), torch.cuda.CUDAGraph()
    blockwise_grouped_gemm(*x, *weight, counts)
    with torch.cuda.graph(graph):
        y = blockwise_grouped_gemm(*x, *weight, counts)
    for other in (EDGES[::-1], [0] * 7 + [sum(EDGES)], EDGES):
        counts.copy_(on_device(other))
        graph.replay()
        assert worst_row_error(y, blockwise_case(other, 256, 256, DEVICE)[2]) <= 5e-3
        assert torch.equal(y, blockwise_grouped_gemm(*x, *weight, counts))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_offsets_past_two_billion():
    rows, experts, n = 1 << 19, 128, 4352
    x, weight, want = blockwise_case([3], n, n, DEVICE)

    def ending_in(last, count):
        whole = last.new_zeros((count, *last.shape[1:]))
        whole[-len(last) :] = last
        return whole

    y = blockwise_grouped_gemm(
        *(ending_in(part, rows) for part in x),
        *(ending_in(part, experts) for part in weight),
        on_device([rows - 3] + [0] * (experts - 2) + [3]),
    )
    assert worst_row_error(y[-3:], want) <= 5e-3
