"""The one log line that says what is being served, and how."""

from collections import Counter
from dataclasses import dataclass, field

from mxfp8_kernels import PackedTensor
from mxfp8_plugin.version import version


@dataclass
class Summary:
    quantized: Counter[str] = field(default_factory=Counter)  # layers, by kind
    backends: dict[str, set[str]] = field(default_factory=dict)  # by kind
    left_out: dict[str, list[str]] = field(default_factory=dict)  # layer names, by reason
    unfolded: list[str] = field(default_factory=list)  # layers that folding would damage
    rounded_twice: int = 0  # layers that came as block FP8
    packed_bytes: int = 0
    sixteen_bit_bytes: int = 0

    def add(self, kind: str, weights: list[PackedTensor]) -> None:
        self.quantized[kind] += 1
        for weight in weights:
            self.backends.setdefault(kind, set()).add(weight.backend)
            self.packed_bytes += weight.nbytes
            self.sixteen_bit_bytes += 2 * weight.shape.numel()

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)

    def line(self, source: str, compute: str, device: str, note: str = "") -> str:
        backends = ", ".join(f"{kind} {'+'.join(sorted(b))}" for kind, b in self.backends.items())
        quantized = " and ".join(f"{count} {kind}" for kind, count in self.quantized.items())
        reasons = ", ".join(
            f"{len(names)} {reason}, such as {names[0]}" for reason, names in self.left_out.items()
        )
        if self.unfolded:
            compute += f" (exact for {len(self.unfolded)} layers, such as {self.unfolded[0]})"
        if self.rounded_twice:
            source += f", with {self.rounded_twice} layers rounded a second time to MXFP8"
        saved = (self.sixteen_bit_bytes - self.packed_bytes) / 2**20
        ratio = self.packed_bytes / max(1, self.sixteen_bit_bytes)
        return (
            f"mxfp8: version {version()}; {source}; "
            f"compute {compute} on {device}; "
            f"backends: {backends or 'none'}{note}; quantized {quantized or 'no'} layers; "
            f"left out {reasons or 'none'} (besides embeddings, head, routers and norms); "
            f"saved {saved:,.1f} MiB on this rank ({ratio:.3f} of the 16-bit bytes remain)"
        )
