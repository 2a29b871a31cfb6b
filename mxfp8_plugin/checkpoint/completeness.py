"""Whether a checkpoint has every tensor that its model needs, from names and shapes alone.

Where transformers knows the architecture, its model says what is needed. Any other checkpoint must
have every layer, an embedding, a head unless that is tied, and all the experts of each layer.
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
# What quantizers and older exports store beside a model's own tensors.
_EXTRA = re.compile(r"scale|zero_point|weight_shape|inv_freq|masked_bias|attn\.bias")
# A speculative draft gets its embedding and its head from the target model.
_DRAFT_ARCHITECTURE = re.compile("Draft|Eagle3|EagleModel|LMEagle|DFlash|DSpark|NextN|MTP")
_POOLING = "modules.json"  # marks a sentence-transformers embedding model
_MOST_NAMED = 10_000  # a config may claim any number of layers or experts


class Missing(NamedTuple):
    language_model: list[str]
    towers: list[str]
    is_certain: bool  # whether every single tensor was checked

    @property
    def nothing(self) -> bool:
        return self.is_certain and not self.language_model and not self.towers


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def missing_tensors(config: Mapping[str, Any], shapes: Shapes) -> Missing:
    """`shapes` are those of the unquantized model's tensors, under a checkpoint's names."""
    facts, skeleton = ModelFacts.of(config), skeleton_of(config)
    names = list(islice(_absent_experts(shapes, facts, skeleton), _MOST_NAMED))
    if skeleton is not None:
        names += _absent_from(skeleton, shapes, facts)
    else:
        names += islice(_absent_parts(config, shapes, facts), _MOST_NAMED)
    text = [name for name in names if not in_tower(name)]
    return Missing(text, [name for name in names if in_tower(name)], skeleton is not None)


def check_whole(manifest: Manifest) -> list[str]:
    """Add a fault if the checkpoint lacks a tensor. Returns notes on what it may do without."""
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
    """In the layers that have any. Experts are stored in many more ways than transformers knows."""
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
        if have & {"gate_proj", *needed}:  # else they go by names that we do not know
            yield from (f"{role} of {layer}" for role in sorted(needed - have))


def _absent_from(skeleton: Skeleton, shapes: Shapes, facts: ModelFacts) -> Iterator[str]:
    parts: dict[str, set[str | None]] = defaultdict(set)
    counts: dict[str, int] = {}
    unknown: dict[object, list[int]] = defaultdict(list)  # their sizes, by place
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
        elif place[1] is None:  # a checkpoint may name it in a way that transformers does not know
            is_there = math.prod(shape) in unknown[place]
        else:
            is_there = bool(unknown[place]) and in_any_layer(name) not in kinds_given
        if not is_there:
            ways = skeleton.saved_as(name) or [[name]]
            yield from (part for part in ways[0] if part not in shapes)


def _place(name: str) -> tuple[bool, int | None]:
    return in_tower(name), layer_number(name)


def _absent_parts(config: Mapping[str, Any], shapes: Shapes, facts: ModelFacts) -> Iterator[str]:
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
    """Whether it has a row for each token. Some vocabularies are padded, or configs overstate."""
    return len(shape) == 2 and 2 * shape[0] > facts.vocabulary
