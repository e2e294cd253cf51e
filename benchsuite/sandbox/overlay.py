"""A copy-on-write view of all files. Its whole state is in one folder, so that several processes can share it.

The changed entry at the path P is at `files/P` in that folder. A folder there is one of two kinds. A *partial* folder
has a link named BASE to a real folder, whose entries show through. A *whole* folder lists all its entries, and an
unchanged one is a *stub*: a link to the real entry. So creating is cheap, and removing or renaming copies no data.
"""

import errno
import fcntl
import mmap
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple

# The functions of `os` as they are before any is replaced. Like `os.path`, most of the library would call the new ones.
real = SimpleNamespace(**vars(os))
BASE = ".benchsuite-base"
# A stub's target starts with this, and goes on with an absolute path.
STUB = "/./."
MAX_LINKS = 40
MAX_CACHED_FOLDERS = 100_000
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_UNCHANGED = bytes(8)


class WriteRefused(RuntimeError):
    """Not an OSError, because `shutil.move` and many scripts would then try another way."""


class Node(NamedTuple):
    """`path` has no links, and `location` is where the entry really is. `mode` is 0 if it does not exist.

    A folder that is in the overlay `is_changed`. `base` is the real folder whose entries show through, if any.
    """

    path: str
    location: str
    mode: int
    is_changed: bool = False
    base: str | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def _mode_of(location: str) -> int:
    try:
        mode: int = real.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return mode


def _copy_file(source: str, target: str) -> None:
    status = real.stat(source)
    with (
        open(real.open(source, os.O_RDONLY), "rb") as old,
        open(real.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, status.st_mode & 0o777), "wb") as new,
    ):
        shutil.copyfileobj(old, new, 2**20)
    real.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _move(source: str, target: str) -> None:
    """Landlock's first version lets nothing be renamed into another folder, and neither does another disk."""
    try:
        real.replace(source, target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    if stat.S_ISDIR(mode := _mode_of(source)):
        with suppress(FileExistsError):
            real.mkdir(target)
        for name in real.listdir(source):
            _move(f"{source}/{name}", f"{target}/{name}")
        real.rmdir(source)
        return
    with suppress(FileNotFoundError):
        real.unlink(target)
    real.symlink(real.readlink(source), target) if stat.S_ISLNK(mode) else _copy_file(source, target)
    real.unlink(source)


class Overlay:
    """Writes under `writable` are real. `allowed` has those of them that the user chose.

    The kernel lets a process write under a path, but not create or remove that path itself. So an allowed path always
    exists, and is *hidden* while it is empty and should not exist.

    With `is_local`, all processes that share the overlay are on this machine, and can see its changes at once.
    """

    def __init__(self, folder: str, writable: list[str], allowed: list[str], *, is_local: bool = True) -> None:
        self.root, self._folder = f"{folder}/files", folder
        self._writable, self._allowed, self._is_local = [*writable, *allowed], allowed, is_local
        self._locked = threading.local()
        descriptor = real.open(f"{folder}/version", os.O_RDWR)
        # Each change writes new random bytes here. Until then, what is known of the real folders stays true.
        self._version = mmap.mmap(descriptor, len(_UNCHANGED))
        os.close(descriptor)
        self._real_folders: tuple[bytes, dict[str, Node]] = _UNCHANGED, {}

    @staticmethod
    def create(folder: str) -> None:
        """Make an empty overlay in this folder."""
        for name in ("files", "hidden"):
            real.mkdir(f"{folder}/{name}")
        real.symlink("/", f"{folder}/files/{BASE}")
        with open(f"{folder}/version", "wb") as file:
            file.write(_UNCHANGED)

    @property
    def is_empty(self) -> bool:
        return self._is_local and self._version[:] == _UNCHANGED

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if getattr(self._locked, "is_held", False):
            yield
            return
        descriptor = real.open(f"{self._folder}/version", os.O_RDWR)
        try:
            self._locked.is_held = True
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._version[:] = os.urandom(len(_UNCHANGED))
            yield
        finally:
            self._version[:] = os.urandom(len(_UNCHANGED))
            self._locked.is_held = False
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have the descriptor too.
            os.close(descriptor)

    def as_seen(self, location: str) -> str:
        """The path for which a location in the overlay stands."""
        if not location.startswith(self.root) or not is_under(location, [self.root]):
            return location
        return location[len(self.root) :] or "/"

    def find(self, path: str, *, follow: bool = True) -> Node:
        """Raises OSError if a folder above it is missing."""
        if not path:
            raise failure(errno.ENOENT)
        path = self.as_seen(path if path[0] == "/" else f"{real.getcwd()}/{path}")
        for _ in range(MAX_LINKS):
            above, _, name = path.rpartition("/")
            folder = self._find_folder(above)
            if name in ("", "."):
                return folder
            if name == "..":
                return self._find_folder(folder.path.rpartition("/")[0])
            node = self._child(folder, name)
            if not (follow and stat.S_ISLNK(node.mode)):
                return node
            if node.path.startswith(_NOT_FILES) and not node.path.startswith("/dev/shm/"):
                # A link such as /proc/self/fd/1 may lead to something that has no path.
                return node._replace(mode=real.stat(node.location).st_mode, base=node.location)
            target = real.readlink(node.location)
            path = self.as_seen(target) if target.startswith("/") else f"{folder.path}/{target}"
        raise failure(errno.ELOOP)

    def _find_folder(self, path: str) -> Node:
        if not path:
            return Node("", "/", stat.S_IFDIR, True, "" if _mode_of(f"{self.root}/{BASE}") else None)
        version, known = self._real_folders
        if version != (now := self._version[:]) or len(known) > MAX_CACHED_FOLDERS:
            self._real_folders = now, (known := {})
        if node := known.get(path):
            return node
        try:
            node = self.find(path)
        except RecursionError:
            raise failure(errno.ELOOP) from None
        if not node.is_folder:
            raise failure(errno.ENOTDIR if node.mode else errno.ENOENT)
        is_steady = self._is_local and not getattr(self._locked, "is_held", False)
        if is_steady and not node.is_changed:
            known[path] = node
        return node

    def _child(self, folder: Node, name: str) -> Node:
        path = f"{folder.path}/{name}"
        if path in self._allowed:  # Even if a folder above it was removed and made again.
            return Node(path, path, 0 if self._is_hidden(path) else _mode_of(path), False, path)
        location = self.root + path
        mode = _mode_of(location) if folder.is_changed else 0
        if stat.S_ISDIR(mode):
            try:
                base = real.readlink(f"{location}/{BASE}")
            except FileNotFoundError:
                base = None
            return Node(path, base or location, mode, True, base)
        if stat.S_ISLNK(mode) and (target := real.readlink(location)).startswith(STUB):
            location = target[len(STUB) :]
        elif mode or folder.base is None:
            return Node(path, location, mode)
        else:
            location = f"{folder.base}/{name}"
        return Node(path, location, _mode_of(location), False, location)

    def is_writable(self, node: Node) -> bool:
        """Whether a write to it is real."""
        if node.is_changed or node.location.startswith(self.root + "/"):
            return False
        is_special = node.location.startswith(_NOT_FILES) and not node.location.startswith("/dev/shm/")
        return is_special or is_under(node.location, self._writable)

    def _marker_of(self, allowed: str) -> str:
        return f"{self._folder}/hidden/{self._allowed.index(allowed)}"

    def _is_hidden(self, allowed: str) -> bool:
        if not _mode_of(self._marker_of(allowed)):
            return False
        return not (real.listdir(allowed) if stat.S_ISDIR(_mode_of(allowed)) else real.stat(allowed).st_size)

    def hide(self, allowed: str) -> None:
        with self._changing(), suppress(FileExistsError):
            real.symlink(allowed, self._marker_of(allowed))

    def _show(self, node: Node, *, as_folder: bool) -> None:
        """Call this before a writable entry is created."""
        if node.location not in self._allowed:
            return
        if stat.S_ISDIR(_mode_of(node.location)) != as_folder:
            kind = "folder" if as_folder else "file"
            raise WriteRefused(f"--allow-writes {node.location} did not exist. Create it as a {kind} first.")
        with suppress(FileNotFoundError):
            real.unlink(self._marker_of(node.location))

    def names_in(self, folder: Node) -> list[str]:
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
        unchanged = [] if folder.base is None else real.listdir(folder.base or "/")
        names = dict.fromkeys([*unchanged, *self.changed_names_in(folder)])
        for above, _, name in (each.rpartition("/") for each in self._allowed):
            if above == folder.path:
                names.pop(name, None)
                names |= dict.fromkeys([name] if self._child(folder, name).mode else [])
        return list(names)

    def changed_names_in(self, folder: Node) -> list[str]:
        return [name for name in real.listdir(self.root + folder.path) if name != BASE] if folder.is_changed else []

    def _parent_of(self, node: Node) -> Node:
        return self._find_folder(node.path.rpartition("/")[0])

    def _make_partial(self, folder: Node) -> None:
        if folder.is_changed:
            return
        self._make_partial(self._parent_of(folder))
        location, draft = self.root + folder.path, f"{self.root}{folder.path.rpartition('/')[0]}/{BASE}-new"
        real.mkdir(draft, stat.S_IMODE(folder.mode) | 0o700)
        real.symlink(folder.location, f"{draft}/{BASE}")
        with suppress(FileNotFoundError):
            real.unlink(location)
        real.rename(draft, location)

    def _make_whole(self, folder: Node) -> None:
        self._make_partial(folder)
        if folder.base is None:
            return
        for name in real.listdir(folder.base or "/"):
            with suppress(FileExistsError):
                real.symlink(f"{STUB}{folder.base}/{name}", f"{self.root}{folder.path}/{name}")
        real.unlink(f"{self.root}{folder.path}/{BASE}")

    def _make_removable(self, node: Node) -> str:
        """Returns its place in the overlay. If nothing is there, the entry is gone."""
        parent = self._parent_of(node)
        if parent.base is not None and _mode_of(f"{parent.base}/{node.path.rpartition('/')[2]}"):
            self._make_whole(parent)
        return self.root + node.path

    def to_write(self, path: str, *, keep: bool = True, follow: bool = True) -> str:
        """Where to create or change the entry. With `keep`, the content of a file is there already."""
        node = self.find(path, follow=follow)
        if self.is_writable(node) or stat.S_IFMT(node.mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR):
            if not node.mode:
                self._show(node, as_folder=False)
            return node.location
        location = self.root + node.path
        if node.location == location and not self.is_empty:
            return location
        with self._changing():
            node = self.find(path, follow=follow)
            self._make_partial(node if node.is_folder else self._parent_of(node))
            if node.mode and not node.is_folder and node.location != location:
                draft = f"{location.rpartition('/')[0]}/{BASE}-new"
                if stat.S_ISLNK(node.mode):
                    real.symlink(real.readlink(node.location), draft)
                elif keep:
                    _copy_file(node.location, draft)
                else:
                    os.close(real.open(draft, os.O_WRONLY | os.O_CREAT, node.mode & 0o777))
                real.replace(draft, location)
        return location

    def to_create(self, path: str) -> str:
        if self.find(path, follow=False).mode:
            raise failure(errno.EEXIST)
        return self.to_write(path, follow=False)

    def make_folder(self, path: str, mode: int) -> None:
        path = path.rstrip("/") or path
        node = self.find(path, follow=False)
        if node.location in self._allowed and not node.mode:
            self._show(node, as_folder=True)
        else:
            real.mkdir(self.to_create(path), mode)

    def remove(self, path: str, *, as_folder: bool) -> None:
        with self._changing():
            node = self.find(path.rstrip("/") if as_folder else path, follow=False)
            if not node.mode:
                raise failure(errno.ENOENT)
            if node.is_folder != as_folder:
                raise failure(errno.ENOTDIR if as_folder else errno.EISDIR)
            if as_folder and self.names_in(node):
                raise failure(errno.ENOTEMPTY)
            if node.location in self._allowed:
                if not as_folder:
                    real.truncate(node.location, 0)
                self.hide(node.location)
                return
            location = node.location if self.is_writable(node) else self._make_removable(node)
            if node.is_changed:
                for name in real.listdir(location):  # Its BASE, or the stub of a hidden entry.
                    real.unlink(f"{location}/{name}")
            (real.rmdir if stat.S_ISDIR(_mode_of(location)) else real.unlink)(location)

    def show_instead(self, path: str, location: str | None) -> bool:
        """Make a file seem to be the one at `location`, or not to exist. No real file is changed.

        Returns False if that cannot be done, because writes to the path are real.
        """
        if is_under(path, self._writable):
            return False
        with self._changing():
            missing, above = [], path.rpartition("/")[0]
            while location and not _mode_of(above or "/"):
                missing.append(above)
                above = above.rpartition("/")[0]
            for folder in reversed(missing):
                if not (node := self.find(folder)).mode:
                    self._make_partial(self._parent_of(node))
                    real.mkdir(self.root + node.path)
            node = self.find(path, follow=False)
            if node.is_folder or is_under(node.path, self._writable):
                return False
            self._make_partial(self._parent_of(node))
            with suppress(FileNotFoundError):
                real.unlink(self.root + node.path if location else self._make_removable(node))
            if location:
                real.symlink(f"{STUB}{location}", self.root + node.path)
        return True

    def check_move(self, old: Node, new: Node) -> None:
        """A real file must not move to a place that is thrown away."""
        has_allowed = any(is_under(old.location, [each]) or is_under(each, [old.location]) for each in self._allowed)
        if has_allowed and not is_under(new.location, self._allowed):
            raise WriteRefused(f"Moving {old.path} to {new.path} would lose it. Add --allow-writes {new.path}.")

    def rename(self, source: str, target: str) -> None:
        with self._changing():
            old, new = (self.find(path.rstrip("/") or path, follow=False) for path in (source, target))
            if not old.mode:
                raise failure(errno.ENOENT)
            if old.path == new.path:
                return
            if is_under(new.path, [old.path]):
                raise failure(errno.EINVAL)
            if new.mode and new.is_folder != old.is_folder:
                raise failure(errno.EISDIR if new.is_folder else errno.ENOTDIR)
            self.check_move(old, new)
            if new.is_folder:
                self.remove(new.path, as_folder=True)
            is_top = old.location in self._allowed or new.location in self._allowed
            if is_top or (self.is_writable(new) and not self.is_writable(old)):
                self._move_by_copying(old, new.path)
                return
            location = old.location if self.is_writable(old) else self._make_removable(old)
            if not self.is_writable(new):
                self._make_partial(self._parent_of(new))
            _move(location, new.location if self.is_writable(new) else self.root + new.path)

    def _move_by_copying(self, old: Node, target: str) -> None:
        if old.is_folder:
            self.make_folder(target, stat.S_IMODE(old.mode))
            for name in self.names_in(old):
                self.rename(f"{old.path}/{name}", f"{target}/{name}")
        else:
            if self.find(target, follow=False).mode:
                self.remove(target, as_folder=False)
            self.copy(old, target)
        self.remove(old.path, as_folder=old.is_folder)

    def copy(self, old: Node, target: str) -> None:
        if stat.S_ISLNK(old.mode):
            real.symlink(real.readlink(old.location), self.to_create(target))
        else:
            _copy_file(old.location, self.to_create(target))

    def for_program(self, path: str) -> str:
        """The place at which another program can create, remove or move the entry, and all that is under it."""
        with self._changing():
            try:
                node = self.find(path.rstrip("/") or path, follow=path.endswith("/"))
            except FileNotFoundError:
                above, _, name = path.rstrip("/").rpartition("/")
                return f"{self.for_program(above + '/')}/{name}"
            if self.is_writable(node):
                if node.location in self._allowed and stat.S_ISDIR(_mode_of(node.location)):
                    self._show(node, as_folder=True)
                return node.location
            if node.mode:
                self._make_removable(node)
            self._make_partial(self._parent_of(node))
            self._make_tree_whole(self.find(node.path, follow=False))
        return self.root + node.path

    def to_list(self, path: str) -> str | None:
        """The place at which another program finds all the entries of a folder. None if that is the real folder."""
        if (node := self.find(path)).is_changed:
            with self._changing():
                self._make_whole(self.find(path))
            return self.root + node.path
        return None if node.location == node.path or not node.is_folder else node.location

    def _make_tree_whole(self, node: Node) -> None:
        if node.is_folder and not self.is_writable(node):
            self._make_whole(node)
            folder = self.find(node.path)
            for name in self.names_in(folder):
                self._make_tree_whole(self._child(folder, name))

    def written_bytes(self) -> dict[str, int]:
        """By the path of each folder that has new or changed files."""
        sizes: dict[str, int] = {}
        pending = [self.root]
        while pending:
            with suppress(OSError), real.scandir(folder := pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif not entry.is_symlink():
                        sizes[self.as_seen(folder)] = sizes.get(self.as_seen(folder), 0) + entry.stat().st_size
        return sizes
