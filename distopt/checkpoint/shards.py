"""One rank's file: safetensors, with a checksum for each block of each piece.

safetensors' own writer wants every tensor in host memory at once, and its reader can't check a
range before using it. So the header is made and read here, and the bytes are streamed.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import torch

from distopt.checkpoint.manifest import damaged, parse_json, size_of, trusting
from distopt.checkpoint.plan import WriteItem
from distopt.checkpoint.tensors import BLOCK_BYTES, SAFETENSORS_DTYPES, blocks_of

#: A shard's line in the manifest: its name, its size and the checksum of its header.
WriteResult = dict[str, Any]
Layout = Mapping[str, tuple[torch.dtype, Sequence[int]]]

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SYNC_EVERY_BYTES = 2**24
_DIGITS = 8


def widest_first(layout: Layout) -> Layout:
    """In this order every tensor is aligned, with no padding."""
    return dict(sorted(layout.items(), key=lambda item: -item[1][0].itemsize))


def header_for(layout: Layout, metadata: Mapping[str, str]) -> bytes:
    """All of a safetensors file that comes before the tensors' bytes."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape) in layout.items():
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        entries[name] = {
            "dtype": SAFETENSORS_DTYPES.get(dtype, "U8"),
            "shape": list(shape) if dtype in SAFETENSORS_DTYPES else [nbytes],
            "data_offsets": [offset, offset + nbytes],
        }
        offset += nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(f"{len(layout):,} tensors are too many for one safetensors file.")
    return _LENGTH.pack(len(text)) + text


def in_background(pool: ThreadPoolExecutor, work: Callable[[], None]) -> Future[None]:
    """In the background, unless this is an ``atexit`` handler, where no thread may start."""
    try:
        return pool.submit(work)
    except RuntimeError:
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def stream(file: BinaryIO, blocks: Iterable[memoryview]) -> None:
    """Write the blocks. The disk starts on the first ones while the rest are on their way."""
    with ThreadPoolExecutor(1) as pool:
        syncing: Future[None] | None = None
        unsynced = 0
        for block in blocks:
            unsynced += file.write(block)
            if unsynced >= _SYNC_EVERY_BYTES and (syncing is None or syncing.done()):
                # A disk reports each failure once, so no result may go unread.
                if syncing is not None:
                    syncing.result()
                syncing, unsynced = in_background(pool, lambda: os.fsync(file.fileno())), 0
        if syncing is not None:
            syncing.result()


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_shard(path: Path, pieces: Mapping[str, WriteItem]) -> WriteResult:
    layout = widest_first({n: (p.dtype, [len(p.span.elements)]) for n, p in pieces.items()})
    # The header comes first and is known last. Its length is known now.
    sums = {name: [0] * -(-piece.nbytes // BLOCK_BYTES) for name, piece in pieces.items()}

    def header() -> bytes:
        metadata = {name: "".join(f"{crc:08x}" for crc in each) for name, each in sums.items()}
        return header_for(layout, {"block_bytes": str(BLOCK_BYTES), **metadata})

    def blocks() -> Iterator[memoryview]:
        for name in layout:
            known = pieces[name].checksums
            for number, block in enumerate(blocks_of(pieces[name].flat())):
                sums[name][number] = crc32(block) if known is None else known[number]
                yield block

    with open(path, "xb") as file:
        file.seek(len(header()))
        stream(file, blocks())
        size, final = file.tell(), header()
        file.seek(0)
        file.write(final)
        sync(file)
    return {"name": path.name, "bytes": size, "header_crc32": f"{crc32(final):08x}"}


def check_size(folder: Path, result: WriteResult) -> None:
    path = folder / result["name"]
    if (size := size_of(path)) != result["bytes"]:
        raise damaged(path, f"has {size:,} bytes in place of {result['bytes']:,}")


class Shard:
    """A shard that is open for reading. Every byte that it gives has passed its checksum."""

    def __init__(self, folder: Path, result: WriteResult) -> None:
        check_size(folder, result)
        self.path = folder / result["name"]
        self._file: Any = None
        prefix = self._fill(memoryview(bytearray(_LENGTH.size)), 0)
        self._origin = _LENGTH.size + _LENGTH.unpack(prefix)[0]
        if self._origin > min(result["bytes"], _LENGTH.size + _MAX_HEADER_BYTES):
            self.close()
            raise damaged(self.path, "has a header of an impossible length")
        header = self._fill(memoryview(bytearray(self._origin)), 0)
        self.close()
        if f"{crc32(header):08x}" != result["header_crc32"]:
            raise damaged(self.path, "fails the checksum of its header")
        self._entries = parse_json(bytes(header[_LENGTH.size :]), self.path)
        with trusting(self.path):
            self._sums = self._entries["__metadata__"]
            self._block = int(self._sums["block_bytes"])
        if not 0 < self._block <= 2**26:
            raise damaged(self.path, "has blocks of an impossible length")

    def read(self, name: str, nbytes: int, wanted: range, out: memoryview | None) -> None:
        """Check some bytes of a piece that has ``nbytes``, and put them into ``out`` if given."""
        with trusting(self.path):
            (begin, end), sums = self._entries[name]["data_offsets"], self._sums[name]
            if end - begin != nbytes or begin < 0:
                raise damaged(self.path, f"and the manifest differ on the size of {name!r}")
        spare = None
        for number in range(wanted.start // self._block, -(-wanted.stop // self._block)):
            start, stop = number * self._block, min((number + 1) * self._block, nbytes)
            low, high = max(start, wanted.start), min(stop, wanted.stop)
            target = None if out is None else out[low - wanted.start : high - wanted.start]
            if target is not None and len(target) == stop - start:
                block, target = target, None
            else:
                spare = spare or memoryview(bytearray(min(self._block, nbytes)))
                block = spare[: stop - start]
            self._fill(block, self._origin + begin + start)
            if f"{crc32(block):08x}" != sums[number * _DIGITS : (number + 1) * _DIGITS]:
                raise damaged(self.path, f"fails its checksum in {name!r}")
            if target is not None:
                target[:] = block[low - start : high - start]

    def close(self) -> None:
        """A later read opens the file again."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def _fill(self, buffer: memoryview, offset: int) -> memoryview:
        try:
            self._file = self._file or open(self.path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError as error:
            raise damaged(self.path, "is missing") from error
        self._file.seek(offset)
        rest = buffer
        while rest:
            if not (count := self._file.readinto(rest)):
                self.close()
                raise damaged(self.path, "ends early")
            rest = rest[count:]
        return buffer
