"""What a config.json says of its model, and what is particular to some types of model."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class Stacks(Enum):
    """The layout of a stack of experts as floats. A quantized stack is always [experts, N, K]."""

    PLAIN = auto()  # [experts, N, K]
    TRANSPOSED = auto()  # [experts, K, N]
    EITHER = auto()  # published transposed, but plain as transformers 5 holds and saves them


@dataclass(frozen=True)
class Family:
    stacks: Stacks = Stacks.PLAIN
    # SGLang's class takes experts only in stacks, laid out as the floats are.
    takes_only_stacks: bool = False
    # It takes stacks too, but after the first one it skips any expert that comes by itself.
    takes_one_form: bool = False
    # transformers builds each expert of linear layers if it loads compressed-tensors.
    unstacked_by_transformers: bool = False
    # Its linear layers are stored as [K, N].
    transposed_linear: bool = False
    # Patterns, as in MXFP8_IGNORE, of the projections that SGLang's class builds in 16 bits.
    sixteen_bit: tuple[str, ...] = ()


_FAMILIES = {
    "gpt_oss": Family(Stacks.TRANSPOSED, takes_only_stacks=True, sixteen_bit=("self_attn",)),
    "llama4": Family(Stacks.TRANSPOSED, unstacked_by_transformers=True),
    "qwen3_vl_moe": Family(Stacks.EITHER),
    "qwen3_omni_moe": Family(Stacks.EITHER),
    "qwen3_5_moe": Family(takes_one_form=True),
    **dict.fromkeys(("gpt2", "openai-gpt", "imagegpt"), Family(transposed_linear=True)),
    "olmo": Family(sixteen_bit=("self_attn",)),
    **dict.fromkeys(("step3p5", "step3p7"), Family(sixteen_bit=("g_proj",))),
    **dict.fromkeys(("afmoe", "deepseek", "minicpm", "xverse"), Family(sixteen_bit=("experts",))),
}


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, with those of the model around it."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(key), Mapping):
            return {**config, **text_part(inner)}
    return config


@dataclass(frozen=True)
class ModelFacts:
    """A number that the config does not give is 0."""

    family: Family = Family()
    depth: int = 0  # without a draft's layers
    hidden: int = 0
    vocabulary: int = 0
    experts: int = 0
    ties_head: bool | None = None  # None if the config does not say, or says both

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelFacts":
        text = text_part(config)

        def number(*keys: str) -> int:
            return next((v for key in keys if type(v := text.get(key)) is int and v > 0), 0)

        types = (str(part.get("model_type")).removesuffix("_text") for part in (config, text))
        ties = [part.get("tie_word_embeddings") for part in (config, text)]
        ties = [tie for tie in ties if tie is not None]
        return cls(
            next(filter(None, map(_FAMILIES.get, types)), Family()),
            number("num_hidden_layers", "n_layer"),
            number("hidden_size", "n_embd"),
            number("vocab_size"),
            number(*EXPERT_COUNT_KEYS),
            bool(ties[0]) if len(set(map(bool, ties))) == 1 else None,
        )
