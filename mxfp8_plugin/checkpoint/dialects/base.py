"""The input (`Fields`), result (`Dialect`) and errors that all dialect readers share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.checkpoint.storage import MX_BLOCK

T = TypeVar("T")


@dataclass(frozen=True)
class Dialect:
    """What a quantization config declares. Tensor headers override it on what is quantized."""

    name: str
    ignored: Patterns = field(default_factory=Patterns)
    targets: Patterns | None = None  # None means every linear layer
    block: tuple[int, int] = MX_BLOCK
    weight_only: bool = False
    fp8_kv_cache: bool = False
    four_bit: bool = False  # whether routed experts may be MXFP4 or INT4
    plain_fp8: bool = False  # whether it is FP8 of a kind that only the converter reads

    def quantizes(self, *names: str) -> bool:
        """Whether the config quantizes a layer. `names` are all the names of that one layer."""
        targeted = self.targets is None or any(name in self.targets for name in names)
        return targeted and not any(name in self.ignored for name in names)


class OtherFormatError(CheckpointError):
    """The config declares a format other than MXFP8."""


class MixedFormatsError(CheckpointError):
    """The checkpoint mixes MXFP8 with a format that the plugin does not serve."""


@dataclass(frozen=True)
class Fields:
    """A JSON object with type-checked getters, whose errors name the file and the key.

    A null value counts as absent.
    """

    values: Mapping[str, Any]
    file: str
    path: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, kind: type[T], description: str, default: T) -> T:
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise self.error(key, f"must be {description}, not {value!r:.80}")
        return value

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.path}{key} {problem}")

    def word(self, key: str) -> str:
        """An enum's value in lower case, or ""."""
        return self._get(key, str, "a string", "").strip().lower()

    def number(self, key: str, default: int = 0) -> int:
        return self._get(key, int, "a whole number", default)

    def block(self, key: str) -> tuple[int, int] | None:
        value: list[Any] = self._get(key, list, "two whole numbers", [])
        if value and (len(value) != 2 or not all(isinstance(size, int) for size in value)):
            raise self.error(key, f"must be two whole numbers, not {value!r:.80}")
        return (value[0], value[1]) if value else None

    def names(self, *keys: str) -> list[str]:
        found: list[str] = []
        for key in keys:
            value: list[Any] = self._get(key, list, "a list of names", [])
            if not all(isinstance(name, str) for name in value):
                raise self.error(key, "must hold only strings")
            found += value
        return found

    def child(self, key: str) -> "Fields":
        return Fields(self._get(key, dict, "an object", {}), self.file, f"{self.path}{key}.")

    def children(self) -> Iterator[tuple[str, "Fields"]]:
        return ((key, self.child(key)) for key in self.values)

    def patterns(self, make: Callable[..., Patterns], texts: list[str], **how: bool) -> Patterns:
        try:
            return make(texts, **how)
        except ValueError as error:
            raise CheckpointError(f"{self.file}: {error}") from None

    def fp8_kv_cache(self) -> bool:
        """Whether the config declares an FP8 KV cache with static scales."""
        if isinstance(self.values.get("kv_cache_scheme"), dict):
            scheme = self.child("kv_cache_scheme")
            stored = not scheme.values.get("dynamic")  # SGLang has no dynamic KV-cache scales
            return stored and scheme.word("type") == "float" and scheme.number("num_bits") == 8
        return "fp8" in (self.word("kv_cache_quant_algo"), self.word("kv_cache_scheme"))

    def mixed(self, layers: str, other: str, block: tuple[int, int] = MX_BLOCK) -> CheckpointError:
        """The error for a config that gives `layers` the format `other`.

        A MixedFormatsError stops a launch even without `--quantization mxfp8`. Checkpoints with
        coarse blocks are left to SGLang without that flag, so they get a plain CheckpointError.
        """
        kind = MixedFormatsError if block == MX_BLOCK else CheckpointError
        return kind(
            f"{self.file}: {other.upper()} is used for {layers}, and mxfp8 does not serve it "
            "beside MXFP8. MXFP8_DISABLE=1 leaves the checkpoint to SGLang's own methods"
        )


def text_config(config: Mapping[str, Any], file: str) -> Fields:
    fields = Fields(config, file)
    return fields.child("text_config") if "text_config" in fields else fields
