"""Applies the policy to a checkpoint's matrices, without building the model."""

from collections.abc import Sequence

from mxfp8_kernels.host import FLOAT_DTYPES
from mxfp8_plugin.checkpoint.layer_names import stacked_projections
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, by_served_layer, transposed_stacks
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.policy.rules import Decision, Layer, Policy, Reason


def matrix_shape(name: str, shape: Sequence[int], transposed: bool) -> tuple[int, int] | None:
    """[N, K] of a linear layer, or of one projection in a stack. None for any other tensor."""
    if len(shape) == 2:  # a bare parameter, such as `in_proj_weight`, is no linear layer
        return (shape[0], shape[1]) if name.endswith(".weight") else None
    if len(shape) != 3 or (stack := stacked_projections(name)) is None:
        return None
    n, k = (shape[2], shape[1]) if transposed else shape[1:]
    return None if n % len(stack[1]) else (n // len(stack[1]), k)


def decide_layers(manifest: Manifest, ignore: Patterns, setting: str = "") -> dict[str, Decision]:
    """The decision for each served layer. Errors call the `ignore` patterns `setting`.

    Raises ValueError for a pattern that matches nothing, or only part of a layer.
    """
    policy = Policy(manifest.facts, ignore, manifest.dialect)
    serialized = any(matrix.quantized for matrix in manifest.matrices)
    transposed, decisions = transposed_stacks(manifest.matrices), {}
    unused = set(ignore.texts).difference(*map(ignore.matching, (*manifest.entries, "lm_head")))
    for name, matrices in by_served_layer(manifest.matrices).items():
        shapes = [matrix_shape(m.name, m.shape, m.name in transposed) for m in matrices]
        layer = Layer(
            name,
            [(matrix.module, name) for matrix in matrices],
            [shape for shape in shapes if shape],
            matrices[0].quantized if serialized else None,
        )
        unused -= policy.patterns_matching(layer)
        decision = policy.decide(layer)
        if decision.reason in (None, Reason.STORED, Reason.CONFIG) and not layer.stored_quantized:
            decision = _unconvertible(matrices, None in shapes) or decision
        decisions[name] = decision
    if unused:
        raise ValueError(f"{setting} {min(unused)!r} matches no tensor of {manifest.folder}")
    return decisions


def _unconvertible(matrices: list[Matrix], has_odd_shape: bool) -> Decision | None:
    if has_odd_shape:
        return Decision(Reason.NOT_LINEAR)
    floats = all(matrix.weight.dtype in FLOAT_DTYPES for matrix in matrices)
    return None if floats else Decision(Reason.NOT_FLOATS)
