"""Real ext4 disks whose power can be cut, and the ways in which files get damaged.

A power cut keeps only what the file system has sent to its device. So the image is copied while it is still mounted,
and the copy is mounted in its place. That takes root, and a mount namespace of the suite's own.
"""

import subprocess
from contextlib import contextmanager

SIZE = 2**30  # bytes, of a sparse file
# Without these, ext4 would sync on the programs' behalf: every 5 s, and whenever a file replaces another.
OPTIONS = "loop,commit=600,noauto_da_alloc"


class Disk:
    def __init__(self, folder):
        self.folder, self._image = folder, folder.with_suffix(".img")

    def cut_power(self, kill):
        """Discards what has not been synced. The disk's writers must be frozen by now, and `kill` ends them."""
        _run("cp", "--sparse=always", self._image, copy := self._image.with_suffix(".copy"))
        kill()
        self.unmount()
        copy.replace(self._image)
        self.mount()

    def format(self):
        self.folder.mkdir(parents=True)
        with self._image.open("wb") as image:
            image.truncate(SIZE)
        _run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", self._image)

    def mount(self):
        _run("mount", "-o", OPTIONS, self._image, self.folder)

    def unmount(self):
        _run("umount", "--lazy", self.folder)

    def sync(self):
        """Syncs what the suite itself has written, such as a restored backup."""
        _run("sync", "--file-system", self.folder)

    def discard(self):
        self.unmount()
        self._image.unlink()


@contextmanager
def mounted_disk(folder):
    (disk := Disk(folder)).format()
    disk.mount()
    try:
        yield disk
    finally:
        disk.discard()


def damage_a_file(folder, draw):
    """Damages a random file, and returns its path, its old content and what was done, or None if there is no file.

    Each folder is equally likely, however many files it has.
    """
    by_folder = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.stat().st_size:
            by_folder.setdefault("cache" if path.suffix == ".npz" else path.parent, []).append(path)
    if not by_folder:
        return None
    path = draw.choice(draw.choice(list(by_folder.values())))
    content = path.read_bytes()
    at = draw.randrange(len(content))
    how, damaged = draw.choice(
        [
            ("emptied", b""),
            ("truncated", content[:at]),
            ("zeroed", content[:at] + bytes(len(content[at : at + 2**14])) + content[at + 2**14 :]),
            ("flipped", content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]),
            ("deleted", None),
        ]
    )
    path.unlink() if damaged is None else path.write_bytes(damaged)
    return path, content, how


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)
