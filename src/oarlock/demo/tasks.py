"""The application behind `oarlock demo`: one task, which checksums and compresses a file."""

import bz2
import hashlib
import lzma
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import oarlock
from oarlock import App, Retry

app = App()

COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


@dataclass
class Measured:
    sha256: str
    size: int
    compressed: dict[str, int]


@app.task(name="demo.measure", retry=Retry(attempts=3, delay=1))
def measure(path: Path, fail_once: bool = False) -> Measured:
    if fail_once and oarlock.current().attempt == 1:
        raise OSError("a read error, staged for the demo")
    data = path.read_bytes()
    sizes = {name: len(compress(data)) for name, compress in COMPRESSORS.items()}
    return Measured(hashlib.sha256(data).hexdigest(), len(data), sizes)
