"""Embeddings by image file, kept across runs. SQLite makes that safe to share and to kill."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from uota_fast.errors import UotaError


class EmbeddingCache:
    """One row a file, so a changed file replaces its row. Vectors are fp16."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._database = sqlite3.connect(path, timeout=600)
            self._database.execute("PRAGMA page_size = 16384")  # the default would leave a quarter of each page empty
            self._database.execute("CREATE TABLE IF NOT EXISTS embeddings (file BLOB UNIQUE, stamp BLOB, vector BLOB)")

    def get(self, stamp: bytes) -> np.ndarray | None:
        with self._explained():
            query = "SELECT vector FROM embeddings WHERE file = ? AND stamp = ?"
            row = self._database.execute(query, _keys(stamp)).fetchone()
        return None if row is None else np.frombuffer(row[0], np.float16)

    def put(self, entries: Iterable[tuple[bytes, np.ndarray]]) -> None:
        """Stores all of the entries or none."""
        rows = [(*_keys(stamp), vector.tobytes()) for stamp, vector in entries]
        with self._explained(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UotaError(
                f"The cache {self.path} cannot be used ({error}); free some disk space or delete that file."
            ) from error


def _keys(stamp: bytes) -> tuple[bytes, bytes]:
    name, _, state = stamp.partition(b"\0")
    return hashlib.blake2b(name, digest_size=16).digest(), state
