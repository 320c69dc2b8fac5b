"""Tensors as flat ranges of elements, and those as bytes."""

import ctypes
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from distopt.comm.streams import HOST
from distopt.comm.summaries import checksum
from distopt.zero import ShardedParameter

#: The unit of reading: each block of a piece has a checksum of its own.
BLOCK_BYTES = 2**19
#: How much goes to or from a GPU in one copy.
COPY_BYTES = 32 * BLOCK_BYTES

#: safetensors' names. A shard holds any other dtype as plain bytes.
SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {name_of(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def is_dense(tensor: Tensor) -> bool:
    if isinstance(tensor, ShardedParameter):
        return True
    is_plain = not nn.parameter.is_lazy(tensor) and type(tensor.detach()) is Tensor
    return is_plain and tensor.layout == torch.strided


def is_writable(tensor: Tensor) -> bool:
    """Whether it has memory of its own to copy into. An expanded tensor has not."""
    if isinstance(tensor, ShardedParameter) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor.is_nested or not is_dense(tensor):
        return tensor.is_sparse
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def identity_of(tensor: Tensor) -> object:
    """Tied tensors are one object, or the same view of the same memory."""
    if isinstance(tensor, ShardedParameter) or not is_dense(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def memory_of(flat: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller keeps alive.

    ``Tensor.numpy`` would forbid resizing the user's tensor ever after.
    """
    assert flat.device == HOST and flat.is_contiguous()
    if not flat.numel():
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")


def blocks_of(flat: Tensor) -> Iterator[memoryview]:
    """The bytes of a flat tensor on any device. A block is valid until the next is asked for."""
    for part in flat.split(COPY_BYTES // flat.itemsize):
        on_host = part.to(HOST).contiguous()
        memory = memory_of(on_host)
        for start in range(0, len(memory), BLOCK_BYTES):
            yield memory[start : start + BLOCK_BYTES]


def fingerprint(flat: Tensor) -> tuple[int, ...]:
    """Tells the ranks' copies of a tensor apart, with no copy to the host."""
    if flat.device != HOST:
        return (checksum(flat),)
    return tuple(map(zlib.crc32, blocks_of(flat)))
