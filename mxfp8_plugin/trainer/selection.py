"""Finds the weights of a torch model that a server would quantize, by the server's policy."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from mxfp8_kernels.host import BLOCK, FLOAT_DTYPES
from mxfp8_plugin.checkpoint.layer_names import (
    JOINED,
    Part,
    expert_parts,
    experts_of,
    in_tower,
    is_row_parallel,
    linear_parts,
    served_as,
)
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.policy.rules import Layer, Policy

# Activation checkpointing, torch.compile, FSDP and PEFT add these to a module's name.
_WRAPPERS = {"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module", "base_layer"}
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class Matrix(NamedTuple):
    """A linear layer's weight, or a stack of experts."""

    name: str  # such as `model.layers.0.self_attn.q_proj` or `model.layers.0.mlp.experts.down_proj`
    module: Any
    attribute: str
    is_transposed: bool  # whether a stack is [experts, K, N]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = getattr(self.module, self.attribute).shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)


class ServerSetup(NamedTuple):
    """The server's settings that decide which layers it quantizes."""

    ignore: Patterns
    tp_size: int
    ep_size: int

    def shards(self, matrix: Matrix) -> int:
        """The number of ranks among which the server splits this matrix's K."""
        if not is_row_parallel(matrix.name):
            return 1
        return self.tp_size // self.ep_size if experts_of(matrix.name) else self.tp_size


def is_llama4_experts(module: nn.Module) -> bool:
    return any(base.__name__ == "Llama4TextExperts" for base in type(module).__mro__)


def _served_part(model: nn.Module) -> nn.Module:
    """transformers' model without its wrappers, whose layers, such as a value head, stay plain."""
    found: list[str] = []
    for name, module in model.named_modules():
        is_inner = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
        if hasattr(type(module), "base_model_prefix") and not is_inner:
            found.append(name)
    if len(found) > 1:
        raise ValueError(
            f"{type(model).__name__} holds several models, {found[0]} and {found[1]}; pass the "
            "one that is served"
        )
    return model.get_submodule(found[0]) if found else model


def _facts(model: nn.Module) -> ModelFacts:
    config: Any = getattr(model, "config", None)
    return ModelFacts.of(config.to_dict()) if hasattr(config, "to_dict") else ModelFacts()


def _modules(model: nn.Module, facts: ModelFacts) -> dict[str, nn.Module]:
    """The modules by SGLang's names for them. A wrapped module takes its wrapper's place."""
    modules = {}
    for name, module in model.named_modules():
        parts = [part for part in name.split(".") if part not in _WRAPPERS]
        if not any(part.startswith("lora_") for part in parts):  # adapters are served in 16 bits
            modules[".".join(parts).replace(".mlp.", f".{facts.family.moe_block}.")] = module
    return modules


def _matrices(modules: dict[str, nn.Module]) -> Iterator[Matrix]:
    for name, module in modules.items():
        if isinstance(module, nn.Embedding | _ConvNd):
            continue
        is_transposed = is_llama4_experts(module) or getattr(module, "is_transposed", False)
        own = [attribute for attribute, _ in module.named_parameters(recurse=False)]
        for attribute in (*own, *getattr(module, "parametrizations", ())):
            if getattr(module, attribute).ndim < 2 or attribute.endswith("bias"):
                continue
            if attribute == "weight":
                yield Matrix(name, module, attribute, is_transposed)
            elif experts_of(f"{name}.{attribute}"):
                yield Matrix(f"{name}.{attribute}", module, attribute, is_transposed)


def _served_as(name: str, modules: dict[str, nn.Module]) -> str:
    """The layer into which SGLang fuses this module, if the model has all of that layer's parts."""
    parent = name.rpartition(".")[0]
    for fused in (*(f"{parent}.{joined}" for joined in JOINED), served_as(name)):
        parts = [part[0] for part in linear_parts(fused, {})]
        if name in parts and all(part in modules for part in parts):
            return fused
    return experts_of(name) or name


def _layer(name: str, matrices: list[Matrix], facts: ModelFacts) -> Layer:
    parts: list[Part] = [(matrix.name, name) for matrix in matrices]
    if experts_of(name):
        parts = expert_parts(name, max(1, facts.experts))
    return Layer(name, parts, [matrix.shape for matrix in matrices])


def _obstacle(matrix: Matrix, modules: dict[str, nn.Module]) -> str | None:
    """Why replacing the module's forward pass would not give what the server computes."""
    module, (parent, _, leaf) = matrix.module, matrix.name.rpartition(".")
    if in_tower(matrix.name):
        return "is in a vision or audio tower, which a server may quantize"
    if is_parametrized(module, matrix.attribute):
        return "is parametrized"
    if getattr(module, matrix.attribute).dtype not in FLOAT_DTYPES:
        return "holds no 16-bit or 32-bit floats"
    if matrix.attribute == "weight":
        is_known = type(module).forward is nn.Linear.forward
    else:  # transformers 5 describes each class of stacked experts by attributes such as this one
        is_known = matrix.attribute in _STACKS and hasattr(module, "has_gate")
    if not is_known and not is_llama4_experts(module):
        return f"is in a {type(module).__name__}, not a plain nn.Linear or transformers' experts"
    is_mambas = leaf == "out_proj" and all(hasattr(modules[parent], key) for key in ("A_log", "D"))
    if is_mambas or isinstance(module, NonDynamicallyQuantizableLinear):
        return "has its weight read directly by the module around it"
    if getattr(module, "_is_expert_parallel", False):
        return "is split among the trainer's ranks by expert parallelism"
    return None


class ServedModel:
    """A trainer's model, under SGLang's names and grouped into SGLang's layers."""

    def __init__(self, model: nn.Module) -> None:
        model = _served_part(model)
        self.title, self.facts = type(model).__name__, _facts(model)
        self.modules = _modules(model, self.facts)
        self.layers: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in _matrices(self.modules):
            self.layers[_served_as(matrix.name, self.modules)].append(matrix)

    def unused_patterns(self, ignore: Patterns) -> set[str]:
        """The patterns that match none of the modules, under any of their names."""
        layers = (_layer(name, matrices, self.facts) for name, matrices in self.layers.items())
        unused = set(ignore.texts).difference(*map(ignore.matching, (*self.modules, "lm_head")))
        return unused.difference(*map(Policy(self.facts, ignore).patterns_matching, layers))


def select(model: nn.Module, setup: ServerSetup) -> dict[str, list[Matrix]]:
    """The matrices of each served layer that is quantized.

    Raises ValueError if the server would quantize a layer that cannot be imitated.
    """
    served = ServedModel(model)
    facts, title = served.facts, served.title
    # Such a pattern may match a layer under SGLang's name, which the server would then leave out.
    if unused := served.unused_patterns(setup.ignore):
        raise ValueError(f"the ignore pattern {min(unused)!r} matches no layer of {title}")
    policy = Policy(facts, setup.ignore, online=True)
    chosen = {}
    for name, matrices in served.layers.items():
        decision = policy.decide(_layer(name, matrices, facts))
        splits_a_block = any(m.shape[1] % (BLOCK * setup.shards(m)) for m in matrices)
        is_plain_tower = in_tower(name) and facts.family.sixteen_bit_tower
        if decision.quantized and not splits_a_block and not is_plain_tower:
            chosen[name] = matrices
    for matrix in (matrix for matrices in chosen.values() for matrix in matrices):
        if obstacle := _obstacle(matrix, served.modules):
            raise ValueError(
                f"cannot fake-quantize {title}: {matrix.name} {obstacle}. To leave such layers in "
                "16 bits, name them both in `ignore` and in the server's MXFP8_IGNORE"
            )
    if not chosen:
        raise ValueError(f"cannot fake-quantize {title}: it has no layer that a server quantizes")
    return chosen
