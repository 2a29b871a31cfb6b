"""Dry-runs a model's own loading code: every write to the model is checked and then skipped.

Only that code knows where each tensor goes. Run for real, it would stop at a bad tensor and leave
the model half updated.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from itertools import filterfalse
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mxfp8_kernels.host import E4M3
from mxfp8_plugin.checkpoint.quantized_tensor import (
    QuantizedTensor,
    Transposed,
    is_block_fp8,
    stored,
)
from mxfp8_plugin.checkpoint.transfer import row_chunks
from mxfp8_plugin.weights.guard import GuardedWeight, written_directly
from mxfp8_plugin.weights.live import LiveWeight, check_quantizable, largest_magnitude
from mxfp8_plugin.weights.update.writes import Writes

NamedTensors = list[tuple[str, Tensor]]

current_dry_run: ContextVar["DryRun | None"] = ContextVar("dry_run", default=None)
# True while loading tensors that have passed a dry run, so that their checks need not repeat.
passed_dry_run: ContextVar[bool] = ContextVar("passed_dry_run", default=False)


def memory_of(tensor: Tensor) -> int:
    """The address of a tensor's storage, which all its views share. 0 if it has none."""
    return 0 if isinstance(tensor, GuardedWeight) else stored(tensor).untyped_storage().data_ptr()


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an ATen operator would modify."""
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = {**{p.name: arg for p, arg in zip(parameters, args, strict=False)}, **kwargs}
    return _tensors_in([given.get(p.name) for p in parameters if p.is_write])


def check_fits(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Raise ValueError unless the values are finite, and stay so as `dtype`."""
    if isinstance(values, Transposed):
        check_fits(name, values.stack, dtype)
    elif isinstance(values, QuantizedTensor):
        check_quantizable(name, values)
        if dtype == torch.float16:
            for rows in row_chunks(len(values), values[0].numel(), values.device):
                check_fits(name, values[rows].float(), dtype)
    elif values.is_floating_point() and values.itemsize > 1:
        largest = largest_magnitude(values)
        if not math.isfinite(largest):
            raise ValueError(f"{name} holds NaN or Inf")
        if dtype.is_floating_point and largest > torch.finfo(dtype).max:
            raise ValueError(f"{name} holds {largest:g}, which is too large for {dtype}")


class PackedGuard(TorchDispatchMode):
    """A dispatch mode that records writes to the model's parameters, and refuses unsafe ones.

    It refuses a direct write to a packed weight, and FP8 values written without their scales to a
    tensor of another dtype.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._paused = False
        self._names = {memory_of(t): name for name, t in _tensors_of(model) if memory_of(t)}
        self._packed = {memory_of(p) for p in model.parameters() if "mxfp8_packed" in vars(p)}
        self.writes = Writes()
        self._parameters: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            self._parameters[memory_of(parameter)].append((name, parameter.data))

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self._paused:
            for target in _written_by(func, args, kwargs or {}):
                self._check_plain(target, args)
                self._note_write(target)
        return func(*args, **(kwargs or {}))

    def _note_write(self, target: Tensor) -> None:
        for name, parameter in self._parameters.get(memory_of(target), ()):
            if _is_part(target, parameter):
                first = (target.data_ptr() - parameter.data_ptr()) // parameter.itemsize
                self.writes.add(name, first, target)

    def _check_plain(self, target: Tensor, args: Sequence[Any]) -> None:
        name = self._names.get(memory_of(target))
        if memory_of(target) in self._packed:
            raise ValueError(written_directly(str(name)))
        if name and target.dtype != E4M3 and any(t.dtype == E4M3 for t in _tensors_in(args)):
            raise ValueError(f"{name} would get FP8 values without their scales")


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():  # includes plain attributes, for cached weights
        for name, value in (*vars(module).items(), *module._buffers.items()):
            if type(value) in (Tensor, nn.Parameter):
                yield f"{prefix}.{name}", value
    yield from model.named_parameters()


class _TrackedList(NamedTensors):
    """A list that remembers the item it yielded last, so that an error can name that tensor."""

    last: tuple[str, Tensor] | None = None

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for item in super().__iter__():
            self.last = item
            yield item
        self.last = None


class DryRun(PackedGuard):
    """A dispatch mode that validates and skips each write to the model or to the update."""

    def __init__(self, model: nn.Module, tensors: NamedTensors) -> None:
        super().__init__(model)
        self.unread = {name for name, _ in tensors}
        self.changed: set[str | None] = set()  # tensors that the loading code modifies in place
        self.dequantized: list[str] = []  # quantized tensors sent to a 16-bit layer
        self.rounded_twice: list[str] = []  # block FP8 sent to an MXFP8 layer
        self.largest_piece = 0  # the most bytes that the real load will upload at once
        self._failure: Exception | None = None
        self._from_old_weights: WeakSet[torch.UntypedStorage] = WeakSet()
        self._model, self._tensors = model, _TrackedList(tensors)
        self._sources: dict[int, NamedTensors] = defaultdict(list)
        for name, tensor in tensors:
            if memory_of(tensor):
                self._sources[memory_of(tensor)].append((name, tensor))

    def run(self, load: Callable[[NamedTensors], object]) -> None:
        """Dry-run `load`. Raises ValueError, naming the tensor, where the real load would fail."""
        token = current_dry_run.set(self)
        try:
            with _attributes_restored(self._model, self._rebound), _pools_run_inline(), self:
                load(self._tensors)
                if self._failure is not None:
                    raise self._failure
        except Exception as error:
            last = self._tensors.last
            if isinstance(error, ValueError) and (last is None or last[0] in str(error)):
                raise
            what = f"{last[0]}, {list(last[1].shape)}," if last else "the update"
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__} "
            raise ValueError(f"{what} cannot load: {kind}{error}") from error
        finally:
            current_dry_run.reset(token)

    @contextmanager
    def errors_recorded(self) -> Iterator[None]:
        """Remember an exception, so that `run` raises it even if the model catches it.

        Some models log a loader's exception and continue, which would leave a stale weight.
        """
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            raise

    def packed_write(self, live: LiveWeight, name: str, rows: range, values: Tensor) -> None:
        """Check and record a write. A quantized layer calls this in place of `live.receive`."""
        data = live.storage().data
        width, (parameter, _) = data.shape[-1], self._parameters[memory_of(data)][0]
        self.writes.runs[parameter].add(range(rows.start * width, rows.stop * width))
        source = self._note_read([values])
        if is_block_fp8(values):
            self.rounded_twice.append(source or values.label)
        with _disable_current_modes():  # the checks write no weight, and this mode is slow
            self._packed_write(live, name, rows, values)

    def _packed_write(self, live: LiveWeight, name: str, rows: range, values: Tensor) -> None:
        live.check(name, values)
        self.largest_piece = max(self.largest_piece, values.numel() * values.itemsize)

    def _plain_write(self, name: str, target: Tensor, values: Tensor) -> None:
        if not self._is_old(values):
            check_fits(name, values, target.dtype)
        if isinstance(values, QuantizedTensor):
            self.dequantized.append(name)

    def _is_old(self, tensor: Tensor) -> bool:
        """Whether it comes from the model's old weights alone. After a release they may be NaN."""
        if type(tensor) not in (Tensor, nn.Parameter):
            return False
        return (
            memory_of(tensor) in self._names or tensor.untyped_storage() in self._from_old_weights
        )

    def _note_origin(self, results: list[Tensor], inputs: list[Tensor]) -> None:
        is_old = bool(inputs) and all(map(self._is_old, inputs))
        note = self._from_old_weights.add if is_old else self._from_old_weights.discard
        for result in results:
            if type(result) is Tensor:
                note(result.untyped_storage())

    def _rebound(self, parameter: Tensor, values: Tensor) -> None:
        """Treat an assignment to `parameter.data` as a write."""
        self._note_write(parameter)
        self._plain_write(self._note_read([values]) or "a weight", parameter, values)

    def _is_protected(self, memory: int) -> bool:
        """Whether writes to this storage must be skipped.

        That includes the update's own tensors, because the real load reads them again.
        """
        return memory in self._names or memory in self._sources

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        targets = _written_by(func, args, kwargs)
        if any(self._is_protected(memory_of(target)) for target in targets):
            with self.errors_recorded():
                self._check_write(func, targets[0], [*args, *kwargs.values()])
            return targets[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        only_a_view = func.is_view and all(
            memory_of(view) == memory_of(args[0]) for view in _tensors_in(result)[:1]
        )
        if not only_a_view:
            self._note_read(_tensors_in(args))
            self._note_origin(_tensors_in((result, targets)), _tensors_in((args, kwargs)))
        return result

    def _check_write(self, func: Any, target: Tensor, args: list[Any]) -> None:
        if memory_of(target) not in self._names:
            self.changed.add(self._note_read([target]))
            return
        self._check_plain(target, args)
        self._note_write(target)
        inputs = [tensor for tensor in _tensors_in(args) if tensor is not target]
        if inputs and all(memory_of(tensor) in self._names for tensor in inputs):
            return  # the inputs are the model's old weights, so there is nothing to check
        name = self._note_read(inputs) or self._names[memory_of(target)]
        if func in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default):
            value = torch.tensor(args[1] if args[1:] else 0, dtype=torch.float64, device="cpu")
            self._plain_write(name, target, value.expand(target.shape))
            return
        if func is torch.ops.aten.copy_.default and inputs:
            if inputs[0].squeeze().shape != target.squeeze().shape:  # copy_ would broadcast
                raise ValueError(
                    f"{name} gives {list(inputs[0].shape)} where {list(target.shape)} is needed"
                )
            self._plain_write(name, target, inputs[0])
            return
        numbers = [torch.tensor(arg, dtype=torch.float64) for arg in args if isinstance(arg, float)]
        for values in (*filterfalse(self._is_old, inputs), *numbers):
            check_fits(name, values, target.dtype)

    def _note_read(self, views: list[Tensor]) -> str | None:
        """Remove the tensors behind these views from `unread`, and return one of their names."""
        names: list[str] = []
        last = self._tensors.last
        for view in views:
            if last is not None and _is_part(view, last[1]):
                names.append(last[0])
            else:  # some models collect several tensors before they load any
                sources = self._sources.get(memory_of(view), ())
                names += [name for name, source in sources if _is_part(view, source)]
        self.unread.difference_update(names)
        return next(iter(names), None)


def _is_part(view: Tensor, whole: Tensor) -> bool:
    """Whether `view` starts inside `whole`.

    Comparing storages is not enough, because all the tensors of a flattened bucket share one.
    """
    view, whole = stored(view), stored(whole)
    last = sum((size - 1) * step for size, step in zip(whole.shape, whole.stride(), strict=True))
    return 0 <= view.data_ptr() - whole.data_ptr() <= last * whole.itemsize


def _is_dataclass_instance(value: object) -> bool:
    """Whether this is a dataclass instance, in which SGLang may buffer a fused weight's parts."""
    return is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")


@contextmanager
def _attributes_restored(
    model: nn.Module, rebound: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    """Undo the loading code's changes to module attributes and to `parameter.data`.

    A dispatch mode cannot see such assignments, or tensors saved for a later call. `rebound` is
    called with each parameter whose data was replaced, and with the new data.
    """
    tables = [vars(module) for module in model.modules()]
    tables += [vars(v) for table in tables for v in table.values() if _is_dataclass_instance(v)]
    tables += [value for table in tables for value in table.values() if type(value) is dict]
    saved = [(table, dict(table)) for table in tables]
    data = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        yield
    finally:
        for table, content in saved:
            for key in table.keys() - content.keys():
                del table[key]
            table.update(content)
        moved = [(p, old, p.data) for p, old in data if p.data_ptr() != old.data_ptr()]
        for parameter, old, _ in moved:
            parameter.data = old
    for parameter, _, new in moved:
        rebound(parameter, new)


@contextmanager
def _pools_run_inline() -> Iterator[None]:
    """Run the work that this thread submits to thread pools inline.

    Some models load through a pool, and a dispatch mode sees only its own thread.
    """
    submit, in_dry_run = ThreadPoolExecutor.submit, threading.get_ident()

    def run_here(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if threading.get_ident() != in_dry_run:
            return submit(pool, work, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done

    setattr(ThreadPoolExecutor, "submit", run_here)  # noqa: B010
    try:
        yield
    finally:
        setattr(ThreadPoolExecutor, "submit", submit)  # noqa: B010
