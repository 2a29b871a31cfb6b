"""The sizes that a config.json gives, and the special cases of some model families."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class Stacks(Enum):
    """The layout of an unquantized stack of experts. A quantized one is always [experts, N, K]."""

    PLAIN = auto()  # [experts, N, K]
    TRANSPOSED = auto()  # [experts, K, N]
    EITHER = auto()  # transposed as published, but plain as transformers 5 holds and saves it


@dataclass(frozen=True)
class Family:
    """How SGLang and transformers treat one `model_type` differently from most."""

    stacks: Stacks = Stacks.PLAIN
    # SGLang's class loads experts only as stacks, in the layout that `stacks` gives.
    takes_only_stacks: bool = False
    # SGLang's class loads both forms, but once it has seen a stack it skips per-expert weights.
    takes_one_form: bool = False
    # transformers rebuilds each expert from linear layers when it loads compressed-tensors.
    unstacked_by_transformers: bool = False
    # The checkpoint stores linear layers as [K, N].
    transposed_linear: bool = False
    # Patterns, as in MXFP8_IGNORE, of the projections that SGLang's class builds in 16 bits.
    sixteen_bit: tuple[str, ...] = ()
    # SGLang's class is known to build its vision tower in 16 bits.
    sixteen_bit_tower: bool = False
    # SGLang's class drops its tower's q_proj, k_proj and v_proj unless one call brings all three.
    joins_tower_qkv: bool = False
    # SGLang's name for the module around the experts, where transformers 5 has renamed it `mlp`.
    moe_block: str = "mlp"


_FAMILIES = {
    "gpt_oss": Family(Stacks.TRANSPOSED, takes_only_stacks=True, sixteen_bit=("self_attn",)),
    "llama4": Family(Stacks.TRANSPOSED, unstacked_by_transformers=True),
    **dict.fromkeys(("qwen3_vl", "qwen3_5"), Family(sixteen_bit_tower=True)),
    "qwen3_vl_moe": Family(Stacks.EITHER, sixteen_bit_tower=True),
    "qwen3_omni_moe": Family(Stacks.EITHER),
    "qwen3_5_moe": Family(takes_one_form=True, sixteen_bit_tower=True),
    **dict.fromkeys(("mixtral", "minimax_m2", "phimoe"), Family(moe_block="block_sparse_moe")),
    **dict.fromkeys(("gpt2", "openai-gpt", "imagegpt"), Family(transposed_linear=True)),
    "minimax_m3_vl": Family(joins_tower_qkv=True),
    "olmo": Family(sixteen_bit=("self_attn",)),
    **dict.fromkeys(("step3p5", "step3p7"), Family(sixteen_bit=("g_proj",))),
    **dict.fromkeys(("afmoe", "deepseek", "minicpm", "xverse"), Family(sixteen_bit=("experts",))),
}


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config, with the language model's nested settings overriding the top-level ones."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(key), Mapping):
            return {**config, **text_part(inner)}
    return config


@dataclass(frozen=True)
class ModelFacts:
    """What the plugin needs from a config. A size that the config does not give is 0."""

    family: Family = Family()
    depth: int = 0  # the number of layers, without those of a speculative draft
    hidden: int = 0
    vocabulary: int = 0
    experts: int = 0
    ties_head: bool | None = None  # None if the config is silent, or contradicts its text config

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
