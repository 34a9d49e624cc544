"""The stand-in node's files, for the benchmark."""

from contextlib import suppress

from tests.support.tree import Tree


class BenchTree(Tree):
    def __init__(self, root):
        super().__init__(root, cores=16)

    def make(self, path):
        """As on a real node, one read gives the effective CPUs of a cgroup that has a cpuset."""
        super().make(path)
        with suppress(FileExistsError):
            (self.folder(path, "cpuset") / "cpuset.cpus.effective").symlink_to("cpuset.cpus")
