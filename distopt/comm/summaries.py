"""Short forms of tensors, settings and sets, for ranks to compare in a handshake."""

import numbers
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from distopt.comm.streams import HOST

_WORDS_AT_ONCE = 2**18
_ODD = 0x2545F4914F6CDD1D


def checksum(tensor: Tensor) -> int:
    """Tells tensors with different bits apart. Waits for the device."""
    return int(device_checksum(tensor))


def device_checksum(tensor: Tensor) -> Tensor:
    """The same number, left on the tensor's device."""
    if not tensor.numel():
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    data = bytes_of(tensor)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    pieces = [*data[:whole].view(torch.int64).split(_WORDS_AT_ONCE), data[whole:].long()]
    # A factor for each place, or swapped rows would go unseen.
    factors = torch.arange(1, max(map(len, pieces)) + 1, device=data.device).mul_(_ODD)
    factors = (factors ^ (factors >> 29)) | 1
    # Sums of integers wrap around, so they don't depend on the order or on the device.
    total = factors.new_zeros(())
    for words in pieces:
        # The shift brings the sign bits down. At the top, they would cancel in pairs.
        total = total * _ODD + (words >> 32).add_(words).mul_(factors[: len(words)]).sum()
    return total


def bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().contiguous()
    # One element is contiguous with any stride, which view() would keep.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def is_readable(value: object) -> bool:
    """Reading a learning rate that is kept on a GPU would make the host wait at every step."""
    return not isinstance(value, Tensor) or value.device == HOST


def comparable(value: object) -> object:
    """A value whose ``repr`` is the same in every process that holds an equal one."""
    if isinstance(value, Tensor):
        return value.tolist() if is_readable(value) and value.numel() < 8 else "a tensor"
    if isinstance(value, list | tuple):
        return [comparable(each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): comparable(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    if isinstance(value, int | str | torch.dtype | None):
        return value
    return f"a {type(value).__name__}"


def to_mask(indices: Iterable[int]) -> int:
    """A set of small numbers as the bits of one, which keeps a handshake short."""
    return sum([1 << index for index in set(indices)])


def from_masks(masks: Iterable[int]) -> list[int]:
    """The numbers in any of the masks, in order."""
    union = 0
    for mask in set(masks):
        union |= mask
    return [index for index, bit in enumerate(reversed(f"{union:b}")) if bit == "1"]
