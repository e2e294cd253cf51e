"""Python's functions on files, as they work on an overlay. Each has the name and the arguments of the one in `os`."""

import builtins
import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from benchsuite.sandbox.overlay import STUB, Node, Overlay, failure, real

Function = Callable[..., Any]
_open_file = builtins.open
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_READERS = ("stat", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_OTHERS = (
    "open", "lstat", "access", "readlink", "listdir", "scandir", "chdir", "getcwd", "getcwdb", "mkdir", "mkfifo",
    "symlink", "link", "rmdir", "unlink", "remove", "rename", "replace", "lchown",
)  # fmt: skip


class _Entry:
    """Stands in for os.DirEntry."""

    def __init__(self, name: Any, path: Any, seen: str) -> None:
        self.name, self.path, self._seen = name, path, seen

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._seen, follow_symlinks=follow_symlinks)

    def _is(self, kind: int, follow_symlinks: bool) -> bool:
        with suppress(OSError):
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_IFLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries:
    """Stands in for the iterator of os.scandir."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


def _is_stub(location: Any, dir_fd: int | None = None) -> bool:
    """An old commit's checkout has stubs for the user's other files. They must not look like links."""
    return os.fsdecode(real.readlink(location, dir_fd=dir_fd)).startswith(STUB)


def _with_own_path(function: Function) -> Function:
    """An error names the path that the caller gave, and not a place in the overlay."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if args and isinstance(args[0], str | bytes | os.PathLike):
                error.filename = os.fspath(args[0])
            raise

    return call


class Functions:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        # The location and the path of each descriptor that was opened for reading. A renamed folder has not moved.
        self._opened: dict[int, tuple[str, str]] = {}

    def replacements(self) -> dict[Function, Function]:
        """For each original function."""
        new = {name: getattr(self, name) for name in _OTHERS}
        new |= {name: partial(self._read, name) for name in _READERS}
        new |= {name: partial(self._change, name) for name in _CHANGERS}
        of_os = {getattr(real, name): _with_own_path(function) for name, function in new.items() if hasattr(real, name)}
        return of_os | {_open_file: self.open_file}

    def _path(self, path: Any, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            os.fstat(path)
            location = real.readlink(f"/proc/self/fd/{path}")
            was_at, seen = self._opened.get(path, ("", ""))
            return seen if was_at == location else self._overlay.as_seen(location)
        text = path if isinstance(path, str) else os.fsdecode(path)
        return text if dir_fd is None or text.startswith("/") else f"{self._path(dir_fd)}/{text}"

    def _existing(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Node:
        node = self._overlay.find(self._path(path, dir_fd), follow=follow)
        if not node.mode:
            raise failure(errno.ENOENT)
        return node

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file object keeps the name that it was given."""
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return _open_file(file, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        overlay, follow = self._overlay, not flags & os.O_NOFOLLOW
        if not flags & (_WRITING | os.O_CREAT):
            if overlay.is_empty:
                return real.open(path, flags, mode, dir_fd=dir_fd)
            node = self._existing(path, dir_fd, follow=follow)
            descriptor = real.open(node.location, flags, mode)
            self._opened[descriptor] = node.location, node.path
            return descriptor
        text = self._path(path, dir_fd)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return real.open(overlay.to_create(text), flags, mode)
        if not flags & os.O_CREAT:
            self._existing(text, follow=follow)
        return real.open(overlay.to_write(text, keep=not flags & os.O_TRUNC, follow=follow), flags, mode)

    def _read(self, name: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._overlay.is_empty or isinstance(path, int)):
            path = self._existing(path, kwargs.pop("dir_fd", None), follow=kwargs.get("follow_symlinks", True)).location
        answer = getattr(real, name)(path, *args, **kwargs)
        if name == "stat" and stat.S_ISLNK(answer.st_mode) and _is_stub(path, kwargs.get("dir_fd")):
            return os.stat(path, dir_fd=kwargs.get("dir_fd"))
        return answer

    def _change(self, name: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            node = self._existing(path, kwargs.pop("dir_fd", None), follow=kwargs.get("follow_symlinks", True))
            path = self._overlay.to_write(node.path or "/", follow=False)
        return getattr(real, name)(path, *args, **kwargs)

    def lchown(self, path: Any, uid: int, gid: int) -> None:
        self._change("chown", path, uid, gid, follow_symlinks=False)

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return self._read("stat", path, dir_fd=dir_fd, follow_symlinks=False)

    def access(self, path: Any, mode: int, **kwargs: Any) -> Any:
        with suppress(OSError):
            return self._read("access", path, mode, **kwargs)
        return False

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        if self._overlay.is_empty:
            return real.readlink(path, dir_fd=dir_fd)
        target = self._overlay.as_seen(real.readlink(self._existing(path, dir_fd, follow=False).location))
        return os.fsencode(target) if isinstance(os.fspath(path), bytes) else target

    def listdir(self, path: Any = None) -> Any:
        if self._overlay.is_empty:
            return real.listdir(path)
        names = self._overlay.names_in(self._existing("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        if self._overlay.is_empty:
            return real.scandir(path)
        path = "." if path is None else path if isinstance(path, int) else os.fspath(path)
        folder, unchanged = self._existing(path), {}
        names = self._overlay.names_in(folder)
        with suppress(OSError):  # Real entries know their kinds, which saves a call for each file of a dataset.
            if folder.base and os.path.samestat(real.stat(path), real.stat(folder.base)):
                with real.scandir(path) as entries:
                    unchanged = {os.fsdecode(entry.name): entry for entry in entries if not entry.is_symlink()}
        for name in self._overlay.changed_names_in(folder):
            unchanged.pop(name, None)

        def entry_of(name: str) -> _Entry:
            own: Any = os.fsencode(name) if isinstance(path, bytes) else name
            return _Entry(own, own if isinstance(path, int) else os.path.join(path, own), f"{folder.path}/{name}")

        return _Entries([unchanged.get(name) or entry_of(name) for name in names])

    def working_folder(self, path: Any) -> str:
        """The real folder that stands for this one."""
        node = self._existing(path)
        return node.location if node.location == (node.path or "/") else self._overlay.to_write(node.path)

    def chdir(self, path: Any) -> None:
        real.chdir(path if self._overlay.is_empty else self.working_folder(path))

    def getcwd(self) -> str:
        return self._overlay.as_seen(real.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._overlay.make_folder(self._path(path, dir_fd), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        real.mkfifo(self._overlay.to_create(self._path(path, dir_fd)), mode)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        real.symlink(src, self._overlay.to_create(self._path(dst, dir_fd)))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: bool
    ) -> None:
        """A hard link to one of the user's files would let a write reach it, so that file is copied."""
        old, target = self._existing(src, src_dir_fd, follow=False), self._path(dst, dst_dir_fd)
        if self._overlay.is_writable(old) or old.location.startswith(self._overlay.root):
            try:
                real.link(old.location, self._overlay.to_create(target), follow_symlinks=False)
                return
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        self._overlay.copy(old, target)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        text = self._path(path, dir_fd)
        node = self._overlay.find(text.rstrip("/") or text, follow=False)
        is_stub = stat.S_ISLNK(node.mode) and _is_stub(node.location)
        if is_stub and self._overlay.names_in(self._overlay.find(text)):
            raise failure(errno.ENOTEMPTY)
        self._overlay.remove(node.path if is_stub else text, as_folder=not is_stub)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._path(path, dir_fd), as_folder=False)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.rename(self._path(src, src_dir_fd), self._path(dst, dst_dir_fd))

    remove, replace = unlink, rename
