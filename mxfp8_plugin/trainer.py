"""For trainers that push weights to a server. Public; needs torch and Triton, not SGLang."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from mxfp8_kernels import quantize
from mxfp8_kernels.formats import BLOCK, FLOAT_DTYPES
from mxfp8_plugin.checkpoint.selection import reason_to_keep
from mxfp8_plugin.layer_names import expert_slices, experts_of, module_of, served_as
from mxfp8_plugin.patterns import Patterns, split_patterns
from mxfp8_plugin.weights import check_quantizable

__all__ = ["quantize_weights"]

_MAYBE_TRANSPOSED = ("c_attn", "c_proj", "c_fc")  # GPT-2 stores these as [K, N]


def quantize_weights(
    named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
    *,
    ignore: str | Sequence[str] = (),
    tp_size: int = 1,
) -> Iterator[tuple[str, Tensor]]:
    """The tensors to send in place of these, which are whole and have the checkpoint's names.

    A weight that the server quantizes becomes `NAME` (float8_e4m3fn) and `NAME_scale_inv` (uint8),
    on its own device, with the bytes that the server would make. The rest pass through. So that
    the layers which the server leaves unquantized do too, give its MXFP8_IGNORE and its --tp.
    One tensor is converted at a time. Raises ValueError if a weight holds NaN or Inf.
    """
    if tp_size < 1:
        raise ValueError(f"tp_size must be 1 or more, not {tp_size}")
    texts = ignore if isinstance(ignore, str) else ",".join(ignore)
    ignored = Patterns.of_parts(split_patterns(texts))
    items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    for name, tensor in items:
        if _is_quantized(name, tensor, ignored, BLOCK * tp_size):
            check_quantizable(name, tensor.detach())
            q = quantize(tensor)
            yield from ((name, q.data), (f"{name}_scale_inv", q.scales))
        else:
            yield name, tensor.detach()


def _is_quantized(name: str, tensor: Tensor, ignored: Patterns, multiple: int) -> bool:
    """In doubt, no: the server makes the same bytes from a weight that comes as floats."""
    module = module_of(name)
    if not name.endswith(("weight", "_proj")) or tensor.ndim not in (2, 3):
        return False
    if tensor.dtype not in FLOAT_DTYPES or reason_to_keep(name, tensor.shape):
        return False
    if module.endswith(_MAYBE_TRANSPOSED):
        return False
    if ignored.matching(module) or ignored.matching(served_as(module)):
        return False
    *_, n, k = tensor.shape
    if slices := expert_slices(name, tensor.shape):
        n = slices[0].rows.stop
    # One projection's rows are another's K, and a layer's experts are quantized all or none.
    return k % multiple == 0 and (experts_of(module) is None or n % multiple == 0)
