"""Writing a file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def destination(path: str | os.PathLike[str]) -> Path:
    """A ``path`` argument, checked before the work whose result it is to hold."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not a {type(path).__name__}.")
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}, which is a directory. Name a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}. Create the directory {path.parent} first.")
    return path


@contextmanager
def replacing(path: Path, draft_name: str = "draft") -> Iterator[Path]:
    """A draft to write, which takes the place of ``path`` if the block ends without an error."""
    path = path.resolve()  # a link stays a link
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, draft_name)
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
