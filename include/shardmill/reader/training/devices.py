"""Batches as tensors, and their way to a device."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from shardmill.errors import SpecError
from shardmill.reader.training.transforms import StepId


def as_tensors(batch: Any, _: StepId) -> Any:
    """Numbers become tensors, ragged rows a list of tensors, and text a list. Masked arrays stay as they are."""
    return _map_leaves(_as_tensor, batch)


def _as_tensor(value: Any) -> Any:
    if type(value) is not np.ndarray:
        return value
    if value.dtype.kind in "mM":
        value = value.view("int64")
    if value.dtype.kind in "biufc":
        can_share = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if can_share else value.copy())
    return list(map(_as_tensor, value)) if value.dtype == object else value.tolist()


def checked_device(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise SpecError(f'`device` is one of PyTorch\'s, such as "cuda", found {device!r:.80}.') from None
    if found.type == "cuda" and not torch.cuda.is_available():
        raise SpecError(f"`device` is {device!r}, but PyTorch finds no CUDA device.")
    return found


class DeviceCopy:
    """A transform that copies a batch to a device. To CUDA it goes through pinned memory, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        """This is made in the training loop's thread, since each thread has its own current CUDA device."""
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device = self._stream.device if self._stream else device

    def __call__(self, batch: Any, _: StepId) -> Any:
        if self._stream is None:
            return _map_tensors(lambda tensor: tensor.to(self._device), batch)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            batch = _map_tensors(self._copied_to_cuda, batch)
        self._stream.synchronize()
        return batch

    def _copied_to_cuda(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(self._device, non_blocking=True)

    def hand_over(self, batch: Any) -> None:
        """CUDA must not give a batch's memory to the next copy while the model's stream still reads it."""
        if self._stream:
            _map_tensors(lambda tensor: tensor.record_stream(torch.cuda.current_stream(self._device)), batch)


def _map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    return _map_leaves(lambda value: function(value) if isinstance(value, torch.Tensor) else value, batch)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A transform may return any nest of mappings, such as a tokenizer's, lists and tuples."""
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({name: _map_leaves(function, one) for name, one in value.items()})
        return mapped
    if isinstance(value, list | tuple):
        items = [_map_leaves(function, one) for one in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value)
