"""The user's folder of compiled models."""

import hashlib
import os
import pathlib
import tempfile
from collections.abc import Callable

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> pathlib.Path:
    """Its files are loaded as code, so nobody else may be able to write there."""
    general = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = pathlib.Path(os.environ.get("SCIFUSE_CACHE_DIR") or f"{general}/scifuse")
    path = path.expanduser().absolute() / f"models-{os.geteuid()}"
    remedy = "set SCIFUSE_CACHE_DIR to a folder of your own"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"compiled models cannot be kept in {path} ({error}); {remedy}") from None
    status = path.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {path}; remove it, or {remedy}")
    return path


def entry(key: list[str], build: Callable[[], bytes]) -> tuple[pathlib.Path, bytes]:
    """The file that holds what `build` makes, and those bytes.

    It ends in their digest, so a damaged one is built again. It appears under its name in one step,
    so processes need no lock.
    """
    path = folder() / hashlib.sha256(repr(key).encode()).hexdigest()

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + content).digest()

    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    content = stored[:-_DIGEST_BYTES]
    if stored[-_DIGEST_BYTES:] != digest(content):
        content = build()
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = pathlib.Path(scratch, "entry")
            written.write_bytes(content + digest(content))
            written.replace(path)
    return path, content
