"""What the file system is asked for: a file's place, its lock, and an atomic replacement."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
lazy import fcntl  # not on Windows, which can still save and load

type PathLike = str | os.PathLike[str]


def file_at(path: PathLike, *, create: bool = False) -> Path:
    """A folder stands for `run.mcmc` in it. `create` makes one that is written as "runs/"."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, such as 'run.mcmc'; got {type(path).__name__}.")
    found = Path(path).expanduser()
    if found.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        found /= "run.mcmc"
        for folder in reversed(found.parents) if create else ():
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                sync_folder_of(folder)
    if not found.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {found.parent} for the file {found.name}.")
    return found


def lock(stream: BinaryIO) -> None:
    """Keep a run out of the file until `unlock`, or until it is closed or the process dies."""
    # NFS grants an exclusive lock only on a file that is open for writing.
    kind = fcntl.LOCK_EX if stream.writable() else fcntl.LOCK_SH
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(
            f"{stream.name} is in use: another run is saving its checkpoints there. Wait for it, "
            "or use another path."
        ) from None


def unlock(stream: BinaryIO) -> None:
    """Closing is not enough while a memory map or a forked child shares the descriptor."""
    fcntl.flock(stream, fcntl.LOCK_UN)


def sync_folder_of(path: Path) -> None:
    """A new name survives a power cut only once its folder is synced."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the permissions of `target`, if the block succeeds."""
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    with contextlib.ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        if os.name == "posix" and target.exists():  # Windows cannot replace an open file anyway
            lock(stack.enter_context(open(target, "r+b" if os.access(target, os.W_OK) else "rb")))
            earlier = target.stat()
            draft.touch(0o600)  # nobody may open it who could not open the earlier file
            stream = stack.enter_context(open(draft, "r+b", buffering=0))
            with contextlib.suppress(OSError):  # only a member may give a file to a group
                os.chown(draft, -1, earlier.st_gid)
            draft.chmod(stat.S_IMODE(earlier.st_mode))
        else:
            stream = stack.enter_context(open(draft, "x+b", buffering=0))
        yield stream
        stream.close()
        os.replace(draft, target)
    sync_folder_of(target)
