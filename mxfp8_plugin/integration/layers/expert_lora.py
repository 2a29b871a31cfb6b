"""LoRA on quantized experts. SGLang's wrapper calls a runner, and gives it two hooks to call."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import resolve_moe_runner_backend
from torch import Tensor, nn

from mxfp8_kernels.host import Adapters, moe_forward_with_lora, why_not_in_steps
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod

_RUNNER_NAME = "mxfp8"


class _QuantInfo(NamedTuple):
    """What the wrapper keeps of its layer, and passes to the runner."""

    layer: Any

    @property
    def w13_weight(self) -> Tensor:
        """SGLang reads only its device."""
        weight: Tensor = self.layer.w13_weight
        return weight


class _Runner(DispatchMoeRunnerCore):
    @property
    def runner_backend(self) -> Any:
        return _runner_backend()

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: _QuantInfo, runner_config: Any, hooks: Any = None
    ) -> Any:
        layer, top_k = quant_info.layer, dispatch_output.topk_output
        if hooks is None or hooks.after_gate_up is None:  # no request of the batch has an adapter
            return layer.quant_method.apply(layer, dispatch_output)
        routes = top_k.topk_weights, top_k.topk_ids
        adapters = Adapters(
            lambda x, out: hooks.after_gate_up(x, out, *routes),
            lambda x, out: hooks.after_down(x, out, *routes),
        )
        experts = layer.quant_method.experts(layer)
        out = moe_forward_with_lora(dispatch_output.hidden_states, experts, *routes, adapters)
        return StandardCombineInput(hidden_states=out)


@cache
def _runner_backend() -> Any:
    register_moe_runner_core(_RUNNER_NAME, _Runner)
    return resolve_moe_runner_backend(_RUNNER_NAME)


def wrap_experts(
    original: Callable[..., None], wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    method = base_layer.quant_method
    if not isinstance(method, Mxfp8MoEMethod):
        original(wrapper, base_layer, *args, **kwargs)
        return
    if reason := why_not_in_steps(method.experts(base_layer)):
        raise ValueError(
            f"{method.name}: mxfp8 cannot add LoRA to these experts, because {reason}. Leave "
            "gate_up_proj or down_proj out of --lora-target-modules, or set MXFP8_IGNORE=experts"
        )
    # The constructor asks the layer which runner it has, and then the method for that one's input.
    runner, base_layer.runner = base_layer.runner, SimpleNamespace(runner_backend=_runner_backend())
    base_layer.quant_method.get_moe_quant_info = lambda layer, _: _QuantInfo(layer)
    original(wrapper, base_layer, *args, **kwargs)
    base_layer.runner = runner
    compat.set_lora_row_order(wrapper, method.activation.interleaved)
    # A model's `load_weights` looks for the parameters under the names that they had before.
    parameters: dict[str, nn.Parameter] = dict(base_layer.named_parameters(recurse=False))
    wrapper._parameters.update(parameters)
