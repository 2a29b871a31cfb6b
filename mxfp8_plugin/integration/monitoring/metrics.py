"""The plugin's Prometheus metrics, which one rank of each replica writes under --enable-metrics."""

from typing import Any, NamedTuple

from mxfp8_plugin.integration import compat

# The kinds of request that count as an update. "session" is the end of one.
ROUTES = ("disk", "tensor", "distributed", "ipc", "session")
_RESULTS = {True: "accepted", False: "refused"}


class _Counters(NamedTuple):
    updates: Any
    seconds: Any
    replica: str


_counters: _Counters | None = None


def start(section: dict[str, Any]) -> None:
    """Publish the info gauge, and counters at zero so that a rate can see their first step."""
    global _counters
    parallel = compat.get("get_parallel")()
    if (
        _counters
        or not compat.worker_flags().enable_metrics
        or parallel.tp_rank
        or parallel.pp_rank
    ):
        return
    # The library chooses its multiprocess mode on import, by a variable that SGLang sets at launch.
    from prometheus_client import Counter, Gauge

    replica = str(parallel.dp_rank or 0)
    info = {
        "dp_rank": replica,
        **{key: section[key] for key in ("version", "compute", "quantizers")},
        "dense_backend": "+".join(section["backends"].get("dense", ())),
        "moe_backend": "+".join(section["backends"].get("MoE", ())),
        "fallbacks": str(len(section["fallbacks"])),
    }
    what = "How MXFP8 is served. The value is always 1."
    Gauge("sglang:mxfp8_info", what, list(info), multiprocess_mode="max").labels(**info).set(1)
    labels = ["dp_rank", "route", "result"]
    _counters = _Counters(
        Counter("sglang:mxfp8_updates", "Requests to update the weights.", labels),
        Counter("sglang:mxfp8_update_seconds", "Time spent on those requests.", labels),
        replica,
    )
    for counter in (_counters.updates, _counters.seconds):
        for route in ROUTES:
            for result in _RESULTS.values():
                counter.labels(replica, route, result)


def count_update(route: str, accepted: bool, seconds: float) -> None:
    if _counters is not None:
        labels = _counters.replica, route, _RESULTS[accepted]
        _counters.updates.labels(*labels).inc()
        _counters.seconds.labels(*labels).inc(seconds)
