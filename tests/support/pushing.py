"""A trainer's side of the routes that take tensors."""

import base64
import io
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from sglang.srt.model_executor.model_runner_components.weight_updater import LocalSerializedTensor
from sglang.srt.utils import MultiprocessingSerializer, init_custom_process_group
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

from support.targets import DEVICE, ON_GPU


def _bucket(named):
    """Wide types first, or their bytes would be unaligned."""
    return FlattenedTensorBucket(sorted(named, key=lambda item: -item[1].itemsize))


def _on_device(tensors):
    return [(name, tensor.contiguous().to(DEVICE)) for name, tensor in tensors.items()]


class Trainer:
    def __init__(self, server, ranks):
        self.server, self.ranks, self._group = server, ranks, None

    @contextmanager
    def session(self):
        self.server.ask("/begin_weight_update")
        try:
            yield
        finally:
            self.ended = self.server.post("/end_weight_update")

    def tensors(self, tensors, load_format=None, **more):
        payload = _on_device(tensors)
        if load_format == "flattened_bucket":
            bucket = _bucket(payload)
            payload = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
        return self._post(payload, load_format, **more)

    def copy_for_each_rank(self, tensors):
        """As `sglang.srt.weight_sync.utils.update_weights` sends them."""
        named = _on_device(tensors)
        copies = ([_serialize(tensor) for _ in range(self.ranks)] for _, tensor in named)
        return self._post(list(zip(tensors, map(LocalSerializedTensor, copies), strict=True)))

    def _post(self, payload, load_format=None, **more):
        copies = [base64.b64encode(_serialize(payload)).decode() for _ in range(self.ranks)]
        return self.server.post(
            "/update_weights_from_tensor",
            serialized_named_tensors=copies,
            load_format=load_format,
            **more,
        )

    def bucket(self, tensors):
        return self.tensors(tensors, "flattened_bucket")

    def broadcast(self, tensors, flattened=False):
        group = self._group or self._join()
        named = sorted(_on_device(tensors), key=lambda item: -item[1].itemsize)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(
                self.server.post,
                "/update_weights_from_distributed",
                names=[name for name, _ in named],
                dtypes=[str(tensor.dtype).removeprefix("torch.") for _, tensor in named],
                shapes=[list(tensor.shape) for _, tensor in named],
                group_name="trainer",
                load_format="flattened_bucket" if flattened else None,
            )
            for tensor in [_bucket(named).flattened_tensor] if flattened else dict(named).values():
                tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
                torch.distributed.broadcast(tensor, group_src=0, group=group)
            return reply.result()

    def broadcast_bucket(self, tensors):
        return self.broadcast(tensors, flattened=True)

    def _join(self):
        listener = socket.create_server(("127.0.0.1", 0))  # torch's own would not be loopback's
        port, size = listener.getsockname()[1], self.ranks + 1
        group = {"world_size": size, "group_name": "trainer", "backend": "gloo"}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(
                self.server.ask,
                "/init_weights_update_group",
                **{"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, **group},
            )
            store = torch.distributed.TCPStore(
                "127.0.0.1", port, size, True, master_listen_fd=listener.detach()
            )
            store = torch.distributed.PrefixStore("trainer", store)
            self._group = init_custom_process_group(store=store, rank=0, **group)
            joined.result()
        return self._group

    def leave(self):
        if self._group is not None:
            torch.distributed.destroy_process_group(self._group)


class _ByValue(pickle.Pickler):
    """torch cannot unpickle an 8-bit float tensor that it pickled by value, but can a view."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1:
            rebuild, (_, *layout) = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            return rebuild, (value.view(torch.uint8)._typed_storage(), *layout)
        return NotImplemented


def _serialize(payload):
    """GPU tensors travel as handles. Handles to host memory work only within a process family."""
    if ON_GPU:
        return MultiprocessingSerializer.serialize(payload)
    stream = io.BytesIO()
    _ByValue(stream).dump(payload)
    return stream.getvalue()
