"""What the first rank logs once a model is ready to serve."""

import logging
from functools import cache

from torch import nn

from mxfp8_kernels.host import BACKENDS, KINDS, MXFP8
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract import check, tested
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.runtime.state import state_of
from mxfp8_plugin.runtime.summary import Summary

logger = logging.getLogger(__name__)


def summarize(model: nn.Module) -> Summary:
    summary = Summary()
    for name, _, method in quantized_layers(model):
        if any(weight.is_unfolded for weight in method.weights):
            summary.unfolded.append(name)
        summary.rounded_twice += any(weight.got_block_fp8 for weight in method.weights)
        prefix = "" if method.weight_format == MXFP8 else f"{method.weight_format} "
        summary.add(prefix + method.kind, [weight.packed() for weight in method.weights])
    for name, layer in model.named_modules():
        if reason := vars(layer).get("mxfp8_left_out"):
            summary.leave_out(name, reason)
    return summary


def report(model: nn.Module) -> None:
    if compat.get("get_parallel")().tp_rank != 0:
        return
    _warn_about_sglang()
    state = state_of(model)
    named = sorted(set(state.backends.values()) - {"auto"})
    note = f" (in place of {' and '.join(named)})" if named and state.device.kind == "cpu" else ""
    compute = state.plan("dense", None).compute
    summary = summarize(model)
    parts = (BACKENDS[name].part_for(k) for k in KINDS for name in summary.backends.get(k, ()))
    if missing := next(filter(None, (part.missing_kernels(state.dtype) for part in parts)), None):
        note = f" ({missing})"
    line = summary.line(state.source, compute, str(state.device), note)
    logger.info("%s; quantizers %s", line, state.fusion.words)
    used = (state.settings.ignore.matching(name) for name, _ in model.named_modules())
    for pattern in sorted(state.coverage.unused_patterns.difference(*used)):
        logger.warning("MXFP8_IGNORE pattern %r matches no layer on this rank", pattern)


@cache
def _warn_about_sglang() -> None:
    """Warn of an untested SGLang. Cached, so that a draft model does not repeat the warning."""
    remarks = list(filter(None, [tested.untested_version(), *check.features_off()]))
    if remarks:
        logger.warning("%s. `mxfp8 doctor` lists what the plugin needs", ". ".join(remarks))
    if unknown := tested.unknown_flags(compat.get("server_args")()):
        logger.warning("mxfp8 has not been tested with %s", ", ".join(unknown))
