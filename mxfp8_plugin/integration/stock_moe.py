"""SGLang's own unquantized mixture of experts, outside a server: the benchmark's baseline."""

from collections.abc import Callable
from functools import cache, partial

from sglang.srt.server_args import ServerArgs
from torch import Tensor

from mxfp8_plugin.integration import compat


@cache
def fused_experts() -> Callable[..., Tensor]:
    """Takes x, w13, w2, and the router's weights and ids. Sets SGLang's flags for this process."""
    compat.get("publish_flags")(ServerArgs(model_path="dummy"), role="scheduler")
    compat.get("get_parallel")().override_permanently(tp_group=None)
    return partial(compat.get("fused_experts"), filter_expert=False)
