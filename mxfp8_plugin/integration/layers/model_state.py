"""Makes a model's `ModelState` from SGLang's flags, its model config and the checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from mxfp8_plugin.checkpoint.arrangement import Arrangement
from mxfp8_plugin.checkpoint.manifest import read_config, read_manifest
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.startup import checkpoints
from mxfp8_plugin.integration.startup.declarations import local_folder
from mxfp8_plugin.policy.coverage import Coverage
from mxfp8_plugin.policy.rules import Policy
from mxfp8_plugin.runtime.settings import read_settings
from mxfp8_plugin.runtime.state import ModelState
from mxfp8_plugin.weights.update.architecture import Architecture


class Origin(NamedTuple):
    """SGLang's description of the model that is about to be built."""

    model_config: Any
    load_config: Any


def new_state(origin: Origin | None, rename: Callable[[str], str]) -> ModelState:
    """`rename` maps a checkpoint's weight name to SGLang's. Lone layers have no origin."""
    settings, typed = read_settings(), compat.get("server_args")()
    state = ModelState(
        settings,
        settings.compute,
        {"dense": typed.fp8_gemm_runner_backend, "MoE": typed.moe_runner_backend},
        compat.get("get_exec")().deterministic.enable_deterministic_inference,
        Coverage(Policy(ignore=settings.ignore, online=True)),
    )
    if origin is not None:
        _read_checkpoint(state, origin, rename)
    return state


def _read_checkpoint(state: ModelState, origin: Origin, rename: Callable[[str], str]) -> None:
    manifest = checkpoints.read_checkpoint(*origin)
    hf_config, is_draft = (
        origin.model_config.hf_config.to_dict(),
        origin.model_config.is_draft_model,
    )
    whole = not checkpoints.is_sharded(origin.load_config)
    folder = local_folder(origin.model_config)
    # A rank's tensors are not those of an update, but the config is.
    read = read_manifest if whole else read_config
    state.architecture = Architecture.of(hf_config, read(folder) if folder else None)

    dialect, facts = manifest.dialect, ModelFacts.of(hf_config)
    policy = Policy(facts, state.settings.ignore, dialect, online=True, is_draft=is_draft)
    depth = state.architecture.depth if is_draft and whole else None
    state.coverage = Coverage(policy, manifest.matrices, rename, depth)
    state.stream.arrangement = Arrangement(state.architecture.config)
    state.stream.labels = manifest.labels()
    state.unpadded_sizes = set(_intermediate_sizes(hf_config))
    if state.coverage.serialized:
        state.source = f"checkpoint dialect {dialect.name if dialect else 'undeclared'}"
    if dialect is not None:
        state.fp8_kv_cache = dialect.fp8_kv_cache
        if dialect.weight_only and state.compute == "auto":
            state.compute = "weight-only"


def _intermediate_sizes(config: Mapping[Any, Any]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _intermediate_sizes(value)
        elif isinstance(value, int) and "intermediate_size" in str(key):
            yield value
