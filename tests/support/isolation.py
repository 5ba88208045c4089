"""A Python environment that has only the given requirements, built without downloading them."""

import os
import sys
from importlib import metadata

from packaging.requirements import Requirement

ISOLATED_PYTHON = [sys.executable, "-S", "-P"]
"""Ignores site-packages and the working directory."""


def build_isolated_environment(directory, *requirement_files):
    """Link the requirements and their dependencies into `directory`; return the variables."""
    directory.mkdir()
    lines = [line for file in requirement_files for line in file.read_text().splitlines()]
    pending, visited = [Requirement(line) for line in lines], set()
    while pending:
        requirement = pending.pop()
        distribution = metadata.distribution(requirement.name)
        assert distribution.name != "cl-runtime"
        if (key := (distribution.name, *sorted(requirement.extras))) in visited:
            continue
        visited.add(key)
        for dependency in map(Requirement, distribution.requires or ()):
            contexts = [{"extra": extra} for extra in ("", *requirement.extras)]
            if not dependency.marker or any(map(dependency.marker.evaluate, contexts)):
                pending.append(dependency)
        record = distribution.read_text("RECORD").splitlines()
        for name in {line.partition(",")[0].partition("/")[0] for line in record}:
            if name != ".." and not (directory / name).is_symlink():
                (directory / name).symlink_to(distribution.locate_file(name))
    return os.environ | {"PYTHONPATH": str(directory)}
