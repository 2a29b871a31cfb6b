"""Runs the experts on what SGLang's DeepEP dispatcher delivers, in either of its two forms.

Neither form applies the routed scaling factor. With DeepEP the model does, as it does for SGLang's
own runners.
"""

from typing import Any

import torch

from mxfp8_kernels.host import Experts, masked_experts, moe_forward, why_not_in_steps
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import require
from mxfp8_plugin.integration.contract.table import Feature


def is_on() -> bool:
    """Ask while the layer is built, because a draft model may have another dispatcher."""
    return bool(compat.get("dispatch_backend")().is_deepep())


def check_launch(experts: Experts, dtype: torch.dtype) -> None:
    """Raises ValueError for anything that would change what the dispatcher sends or waits for."""
    require(Feature.DEEPEP)
    flags = compat.worker_flags()
    if (sent := flags.deepep_dispatcher_output_dtype) not in ("auto", "bf16", None):
        raise ValueError(
            f"mxfp8 quantizes tokens itself: drop --deepep-dispatcher-output-dtype {sent}"
        )
    if flags.enable_single_batch_overlap:
        raise ValueError("--enable-single-batch-overlap waits for DeepGEMM's signals; drop it")
    if dtype == torch.float16:
        raise ValueError("DeepEP sends tokens in bfloat16, so it needs --dtype bfloat16")
    if reason := why_not_in_steps(experts):
        raise ValueError(f"mxfp8 cannot run these experts behind DeepEP, because {reason}")


def ask_for_bf16(layer: Any) -> None:
    """By default the dispatcher would send block FP8."""
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})


def run(experts: Experts, received: Any) -> Any:
    form, x = received.format, received.hidden_states
    if not (form.is_deepep_normal() or form.is_deepep_ll()):
        raise ValueError(f"mxfp8 cannot run experts on tokens in the layout {form.value}")
    if received.hidden_states_scale is not None:
        raise ValueError(f"DeepEP sent {x.dtype} with scales, though mxfp8 asked for bfloat16")
    ids, weights = received.topk_ids, received.topk_weights
    if form.is_deepep_normal():  # the ids are local, and combine only adds up the ranks' results
        out = moe_forward(x, experts._replace(scale=1.0), weights, ids)
        return compat.get("normal_combine_input")(out, ids, weights)
    # The ids and weights are those of this rank's own tokens, and combine applies the weights.
    out = masked_experts(x, experts, received.masked_m, ids.shape[1], received.expected_m)
    return compat.get("low_latency_combine_input")(out, ids, weights)
