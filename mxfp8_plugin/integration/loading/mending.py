"""Mends the places where SGLang's class for a model would answer wrongly or refuse every update."""

from torch import Tensor, nn


class _InPlaceRotary(nn.Module):
    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        rotated = self.rotary(positions, query, key)
        return query.copy_(rotated[0]), key.copy_(rotated[1])


def mend(model: nn.Module, on_cpu: bool) -> None:
    for module in list(model.modules()):
        # MiniMax-M3 would join two unquantized projections and free them, so no update could load.
        if hasattr(module, "maybe_build_fused_qkv_index"):
            vars(module)["maybe_build_fused_qkv_index"] = lambda: None
        # Gemma 4's router puts its scale in a norm that, except on CUDA, ignores it unless told.
        if hasattr(module, "fuse_scale"):
            vars(module.get_submodule("norm"))["with_scale"] = True
        # Llama 4 drops what RoPE returns, and on a CPU RoPE leaves its arguments unchanged.
        rotary = getattr(module, "rotary_emb", None)
        if on_cpu and rotary is not None and type(module).__name__ == "Llama4Attention":
            module.rotary_emb = _InPlaceRotary(rotary)
