"""What a disk could hold after a power cut, for each moment of a job."""

import contextlib
import os
import stat
import threading
from unittest import mock


class Disk:
    """Follows what is synced under a folder. All that is there at the start counts as synced.

    A file's content is safe once the file is synced, and a name once its folder is.
    """

    def __init__(self, root):
        self._root = str(root)
        self._handles = {}  # kept open, so that no inode's number is used twice
        self._synced = {}
        self._lock = threading.Lock()
        self.images = []
        """For each cut: a tree with only the synced names, and one with all the names."""
        self._sync_all(self._inode(self._root))

    def _inode(self, name, folder=None):
        handle = os.open(name, os.O_RDONLY, dir_fd=folder)
        inode = os.fstat(handle).st_ino
        if self._handles.setdefault(inode, handle) != handle:
            os.close(handle)
        return inode

    def _is_folder(self, inode):
        return stat.S_ISDIR(os.fstat(self._handles[inode]).st_mode)

    def _now(self, inode):
        handle = self._handles[inode]
        if not self._is_folder(inode):
            return os.pread(handle, os.fstat(handle).st_size, 0)
        entries = {}
        for name in os.listdir(handle):
            with contextlib.suppress(FileNotFoundError):  # another thread's
                entries[name] = self._inode(name, handle)
        return entries

    def _sync_all(self, inode):
        self._synced[inode] = self._now(inode)
        for child in self._synced[inode].values() if self._is_folder(inode) else ():
            self._sync_all(child)

    def _tree(self, inode, all_names):
        if not self._is_folder(inode):
            return self._synced.get(inode, b"")
        entries = self._now(inode) if all_names else self._synced.get(inode, {})
        return {name: self._tree(each, all_names) for name, each in entries.items()}

    def cut(self):
        root = self._inode(self._root)
        self.images.append((self._tree(root, False), self._tree(root, True)))

    @contextlib.contextmanager
    def followed(self):
        """Cut the power before each sync, and at the end."""

        def fsync(descriptor):
            with self._lock:
                self.cut()
                inode = os.fstat(descriptor).st_ino
                if inode not in self._handles:
                    self._handles[inode] = os.dup(descriptor)
                self._synced[inode] = self._now(inode)

        try:
            with mock.patch.object(os, "fsync", fsync):
                yield
            self.cut()
        finally:
            for handle in self._handles.values():
                os.close(handle)


def write_tree(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, each in tree.items():
        write_tree(path / name, each)
