"""`sglang.launch_server` for a host with little time, and perhaps with one GPU or no TileLang.

Each process that the server spawns imports this file again, and so gets the same stand-ins.
"""

import math
import os
import runpy
from contextlib import nullcontext


def share_the_gpu():
    """Puts every rank on device 0. NCCL refuses that, so gloo carries their tensors."""
    from sglang.srt.distributed import bootstrap
    from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.entrypoints import engine

    def without_nccl(group, *args, build=GroupCoordinator.__init__, **options):
        build(group, *args, **options | {"use_pynccl": False})

    engine.maybe_reindex_device_id = lambda _: nullcontext(0)  # --gpu-id-step may not be 0
    bootstrap._resolve_backend = lambda device: "gloo"
    GroupCoordinator.__init__ = without_nccl
    MultimemAllGatherer._build = lambda *_: None


def skip_tuning():
    """Takes the first tile that builds. SGLang's sparse and linear attention would try hundreds."""
    from triton.runtime.autotuner import Autotuner

    def candidates(tuner, arguments, prune=Autotuner.prune_configs):
        tuner.has_tile = tuner.cache_results = False  # other servers must not find this choice
        return prune(tuner, arguments)

    def times(tuner, *args, measure=Autotuner._bench, **options):
        found = [math.inf] * 3 if tuner.has_tile else measure(tuner, *args, **options)
        tuner.has_tile |= math.isfinite(found[0])
        return found

    Autotuner.prune_configs, Autotuner._bench = candidates, times


def avoid_tilelang():
    """DeepSeek-V4's mixing of residuals, by the Triton and torch code that SGLang also has."""
    from sglang.kernels.ops.layernorm import mhc

    os.environ.update(SGLANG_OPT_USE_TILELANG_MHC_PRE="0", SGLANG_OPT_USE_TILELANG_MHC_POST="0")
    mhc.hc_split_sinkhorn = mhc._hc_split_sinkhorn_triton


skip_tuning()
if os.environ.get("TEST_SHARE_THE_GPU"):
    share_the_gpu()
if os.environ.get("TEST_AVOID_TILELANG"):
    avoid_tilelang()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
