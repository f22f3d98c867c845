"""Decoded images in a memory-mapped file, so that training decodes each once."""

import hashlib
import os
import shutil
import threading
from contextlib import suppress

import numpy as np
from filelock import FileLock

from uota_fast.data.decode import Resize
from uota_fast.data.sources import Images
from uota_fast.storage import cache_dir

DEFAULT_CAP_GIB = 20.0
_KEY_BYTES = 16


class PixelCache:
    """An append-only file of (pixels, key) records for one folder. Threads and processes may share it.

    The key is a hash of the file's stamp and comes last, so a record that a kill cut short is never found.
    """

    def __init__(self, images: Images, resize: Resize, cap_bytes: int) -> None:
        folder = cache_dir() / "pixels"
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{_hash(os.fsencode(f'{images.root} {resize}')).hex()}.u8"
        self._record = np.dtype([("pixels", np.uint8, (resize.size, resize.size, 3)), ("key", f"V{_KEY_BYTES}")])
        self._lock = FileLock(folder / "lock")
        self._threads = threading.Lock()
        self._slots: dict[bytes, int] = {}
        self._records: np.ndarray = np.empty(0, self._record)
        with self._lock:
            self._open()
            self._capacity = self._make_room(images, cap_bytes)

    def get(self, stamp: bytes) -> np.ndarray | None:
        slot = self._slots.get(_hash(stamp))
        return None if slot is None else self._records["pixels"][slot]

    def put(self, stamp: bytes, pixels: np.ndarray) -> None:
        if len(self._records) >= self._capacity:
            return
        with self._threads, self._lock:
            self._catch_up()
            if _hash(stamp) in self._slots or len(self._records) >= self._capacity:
                return
            try:  # a write to the mapping would end in SIGBUS on a full disk
                os.pwrite(self._file.fileno(), pixels.tobytes() + _hash(stamp), self._records.nbytes)
            except OSError:
                self._capacity = 0
            self._catch_up()

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        self.path.touch()
        self._file = self.path.open("r+b")
        self._slots, self._records = {}, np.empty(0, self._record)
        self._catch_up()

    def _catch_up(self) -> None:
        """Map the records that have been added since the last call, by anyone."""
        known, count = len(self._records), os.fstat(self._file.fileno()).st_size // self._record.itemsize
        if count > known:
            self._records = np.memmap(self._file, self._record, "r", shape=(count,))
            for slot in range(known, count):  # by read, as a fault in the mapping would load the pixels around it
                end = (slot + 1) * self._record.itemsize
                self._slots[os.pread(self._file.fileno(), _KEY_BYTES, end - _KEY_BYTES)] = slot

    def _make_room(self, images: Images, cap_bytes: int) -> int:
        """Drop this cache if it is mostly stale, and the least recently used others. Returns the records that fit."""
        if self._slots:
            fresh = sum(_hash(images.stamp(path)) in self._slots for path in images.paths)
            if 2 * fresh < len(self._slots) or self._records.nbytes > cap_bytes:
                self.close()
                self.path.unlink()  # a run that still has it open keeps its copy
                self._open()
        others = sorted(set(self.path.parent.glob("*.u8")) - {self.path}, key=lambda path: -path.stat().st_mtime)
        room = cap_bytes - min(cap_bytes, len(images) * self._record.itemsize)
        for other in others:
            room -= other.stat().st_size
            if room < 0:
                with suppress(OSError):
                    other.unlink()
        spare = shutil.disk_usage(self.path.parent).free // 2
        return min(cap_bytes, self._records.nbytes + spare) // self._record.itemsize


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_KEY_BYTES).digest()
