"""Checks, from names and shapes alone, that a checkpoint has every tensor its model needs.

If transformers implements the architecture, its model lists the required tensors. Any other
checkpoint must have every layer, an embedding, an output head unless that is tied, and all the
experts of each MoE layer.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from mxfp8_plugin.checkpoint.layer_names import (
    experts_of,
    in_any_layer,
    in_prediction_head,
    in_tower,
    layer_number,
    module_of,
    stacked_projections,
)
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.checkpoint.skeleton import Skeleton, skeleton_of

Shapes = Mapping[str, Sequence[int]]

_ONE_EXPERTS = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(.+)")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Tensors that quantizers and older exporters store in addition to the model's parameters.
_EXTRA = re.compile(r"scale|zero_point|weight_shape|inv_freq|masked_bias|attn\.bias")
# A speculative draft gets its embedding and its head from the target model.
_DRAFT_ARCHITECTURE = re.compile("Draft|Eagle3|EagleModel|LMEagle|DFlash|DSpark|NextN|MTP")
_POOLING = "modules.json"  # marks a sentence-transformers embedding model
_MAX_NAMED = 10_000  # bounds the work if a config claims a huge number of layers or experts


class Missing(NamedTuple):
    """The names of the tensors that a checkpoint lacks."""

    language_model: list[str]
    towers: list[str]
    is_certain: bool  # whether transformers' model was available to check each tensor against

    @property
    def nothing(self) -> bool:
        return self.is_certain and not self.language_model and not self.towers


def some(names: Sequence[str]) -> str:
    """The first three names and a count of the rest, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def missing_tensors(config: Mapping[str, Any], shapes: Shapes) -> Missing:
    """Find what a checkpoint lacks. `shapes` has its unquantized shapes, by tensor name."""
    facts, skeleton = ModelFacts.of(config), skeleton_of(config)
    names = list(islice(_absent_experts(shapes, facts, skeleton), _MAX_NAMED))
    if skeleton is not None:
        names += _absent_from(skeleton, shapes, facts)
    else:
        names += islice(_absent_parts(config, shapes, facts), _MAX_NAMED)
    text = [name for name in names if not in_tower(name)]
    return Missing(text, [name for name in names if in_tower(name)], skeleton is not None)


def check_whole(manifest: Manifest) -> list[str]:
    """Add an error to the manifest if a required tensor is missing.

    Returns notes on what is unusual but allowed, such as a stray file or an absent vision tower.
    """
    notes = [f"{path.name} is no part of the checkpoint's weights" for path in manifest.strays]
    if manifest.errors:  # tensors that could not be read would count as missing
        return notes
    missing = missing_tensors(manifest.config, manifest.shapes())
    if missing.language_model == ["lm_head.weight"] and (manifest.folder / _POOLING).exists():
        notes.append("it lacks lm_head.weight, so it can serve embeddings but cannot generate")
        missing = missing._replace(language_model=[])
    has_tower = any(map(in_tower, manifest.entries))
    if names := missing.language_model + missing.towers * has_tower:
        manifest.errors.append(f"{manifest.folder} lacks {some(names)}")
    elif missing.towers:
        notes.append(f"the language model is whole, but it lacks {some(missing.towers)}")
    return notes


def _is_expert_weight(name: str) -> bool:
    return experts_of(module_of(name)) is not None and not name.endswith("bias")


def _absent_experts(shapes: Shapes, facts: ModelFacts, skeleton: Skeleton | None) -> Iterator[str]:
    """Yield the missing experts and projections of each layer that has at least one expert.

    This goes by name patterns, because checkpoints store experts in more ways than transformers can
    load.
    """
    needed, count = {"up_proj", "down_proj"}, facts.experts
    if stacks := [(n, s) for n, s in (skeleton.shapes.items() if skeleton else ()) if len(s) == 3]:
        known = [(found[1], s[0]) for n, s in stacks if (found := stacked_projections(n))]
        needed.update(role for roles, _ in known for role in roles)
        count = min((experts for _, experts in known), default=count)
    roles: dict[str, set[str]] = defaultdict(set)
    singles: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for name, shape in shapes.items():
        if _EXTRA.search(name):
            continue
        if len(shape) == 3 and (stack := stacked_projections(name)):
            roles[stack[0]].update(stack[1])
        elif match := _ONE_EXPERTS.fullmatch(name):
            singles[match[1]][match[3]].add(int(match[2]))
            leaf = module_of(match[3])
            roles[match[1]].update(_ROLES.get(leaf, leaf).replace("_up", "_proj up").split())
    for layer, tensors in singles.items():
        total = count if count and not in_tower(layer) else 1 + max(map(max, tensors.values()))
        for expert in range(total):
            yield from (
                f"{layer}.{expert}.{n}" for n, have in tensors.items() if expert not in have
            )
    for layer, have in roles.items():
        if have & {"gate_proj", *needed}:  # otherwise the projections have unfamiliar names
            yield from (f"{role} of {layer}" for role in sorted(needed - have))


def _absent_from(skeleton: Skeleton, shapes: Shapes, facts: ModelFacts) -> Iterator[str]:
    """Yield the tensors of transformers' model that the checkpoint does not provide.

    SGLang accepts some names that transformers does not. So a stored tensor that transformers
    cannot place may stand in for a missing one at the same `_place`.
    """
    parts: dict[str, set[str | None]] = defaultdict(set)
    counts: dict[str, int] = {}
    unknown: dict[object, list[int]] = defaultdict(list)  # sizes of unrecognized tensors
    with_experts = {_place(name) for name in shapes if _is_expert_weight(name)}
    for name in shapes:
        if ".experts.0." in name:  # ERNIE 4.5 VL stores its vision experts among the text experts
            with_experts.update(map(_place, skeleton.loaded_into(name)[0]))
    for name, shape in shapes.items():
        if _is_expert_weight(name) or in_prediction_head(name):
            continue
        targets, part, count = skeleton.loaded_into(name)
        for target in targets:
            parts[target].add(part)
            counts[target] = count
        if not targets and not _EXTRA.search(name):
            unknown[_place(name)].append(math.prod(shape))
    given = {name for name, have in parts.items() if len(have) >= counts[name]}
    for target, source in skeleton.tied.items():
        if target in given or source in given:
            given.update((target, source))
    kinds_given = set(map(in_any_layer, given))
    for name, shape in skeleton.shapes.items():
        if name in given or any(re.search(p, name) for p in skeleton.optional_patterns):
            continue
        if in_prediction_head(name) or (facts.ties_head and name.endswith("lm_head.weight")):
            continue
        place = _place(name)
        if _is_expert_weight(name):
            is_there = place in with_experts
        elif place[1] is None:  # outside the numbered layers, the size identifies it
            is_there = math.prod(shape) in unknown[place]
        else:
            is_there = bool(unknown[place]) and in_any_layer(name) not in kinds_given
        if not is_there:
            ways = skeleton.saved_as(name) or [[name]]
            yield from (part for part in ways[0] if part not in shapes)


def _place(name: str) -> tuple[bool, int | None]:
    """Whether a tensor is in a vision or audio tower, and its layer's number."""
    return in_tower(name), layer_number(name)


def _absent_parts(config: Mapping[str, Any], shapes: Shapes, facts: ModelFacts) -> Iterator[str]:
    """Yield a missing embedding, head or layer, for a model that transformers does not know."""
    text = [name for name in shapes if not in_tower(name) and not in_prediction_head(name)]
    numbers = set(map(layer_number, text))
    architectures = str(config.get("architectures"))
    is_draft = _DRAFT_ARCHITECTURE.search(architectures) is not None
    if is_draft and numbers == {None}:  # EAGLE-3 calls its only layer `midlayer`
        return
    if facts.vocabulary and not is_draft:
        tables = [n for n in text if layer_number(n) is None and _has_rows(shapes[n], facts)]
        is_head = [re.search(r"head|output|_out|unembed", name) is not None for name in tables]
        generates = re.search("CausalLM|Generation", architectures)
        if all(is_head) and not (tables and facts.ties_head):
            yield "the embedding"
        if not any(is_head) and generates and facts.ties_head is False:
            yield "lm_head.weight"
    yield from (f"layer {number}" for number in range(facts.depth) if number not in numbers)


def _has_rows(shape: Sequence[int], facts: ModelFacts) -> bool:
    """Whether a matrix has about one row per token. Padding and configs make it inexact."""
    return len(shape) == 2 and 2 * shape[0] > facts.vocabulary
