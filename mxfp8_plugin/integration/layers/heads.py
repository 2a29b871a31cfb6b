"""Output heads and embeddings: which a checkpoint need not hold, and how they load."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.arrangement import Named
from mxfp8_plugin.checkpoint.layer_names import in_tower
from mxfp8_plugin.checkpoint.transfer import StagedCopies


def _tables(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The language model's embeddings and heads, by name. A tied head counts as an embedding."""
    embeddings: dict[str, Tensor] = {}
    heads: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, ParallelLMHead):
            heads[name] = parameter
        elif isinstance(layer, VocabParallelEmbedding) and not in_tower(name):
            embeddings[name] = parameter
    return embeddings, heads


def unused(model: nn.Module, model_config: Any) -> frozenset[str]:
    """The embeddings and heads that need no weights from the checkpoint.

    A speculative draft borrows both from its target, and an embedding model never runs its head.
    """
    embeddings, heads = _tables(model)
    if model_config.is_draft_model:
        return frozenset({*embeddings, *heads})
    return frozenset(() if model_config.is_generation else heads)


def with_tied_head(model: nn.Module, load: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `load` to copy the embedding into a separate head that the config declares as tied."""
    embeddings, heads = _tables(model)
    head = next((p for name, p in heads.items() if name.endswith("weight")), None)
    fitting = [p for p in embeddings.values() if head is not None and p.shape == head.shape]
    if head is None or len(fitting) != 1:
        return load

    def load_and_tie(weights: Iterable[Named], *args: Any, **kwargs: Any) -> Any:
        leaves: set[str] = set()

        def noted() -> Iterator[Named]:
            for name, tensor in weights:
                leaves.update(() if in_tower(name) else name.split(".")[-2:-1])
                yield name, tensor

        result = load(noted(), *args, **kwargs)
        if "lm_head" not in leaves and any("embed" in leaf or leaf == "wte" for leaf in leaves):
            head.data.copy_(fitting[0].data)
        return result

    return load_and_tie


@contextmanager
def tables_staged(model: nn.Module) -> Iterator[None]:
    """Copy embeddings and heads through pinned buffers, as the quantized weights are copied."""

    def load(upstream_loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with StagedCopies():
            return upstream_loader(*args, **kwargs)

    tables = [vars(parameter) for kind in _tables(model) for parameter in kind.values()]
    loaders = [(table, table["weight_loader"]) for table in tables if "weight_loader" in table]
    for table, loader in loaders:
        table["weight_loader"] = partial(load, loader)
    try:
        yield
    finally:
        for table, loader in loaders:
            table["weight_loader"] = loader
