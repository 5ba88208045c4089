"""Shared wording of findings about node types."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from cl_runtime.commands.check.deployment.cluster_file import NodeType
from cl_runtime.commands.check.services import CheckMessage

_MAX_LISTED_NAMES = 4


def check_each_node_type(
    node_types: Iterable[NodeType], check_node_type: Callable[[NodeType], Iterable[CheckMessage]]
) -> Iterator[CheckMessage]:
    """Yield each distinct note once, after the names of the node types that it applies to."""
    names: dict[CheckMessage, list[str]] = defaultdict(list)
    for node_type in node_types:
        for note in check_node_type(node_type):
            names[note].append(node_type.name)
    for (level, message), matching in names.items():
        listed, remaining = matching[:_MAX_LISTED_NAMES], len(matching) - _MAX_LISTED_NAMES
        suffix = f" and {remaining} more" if remaining > 0 else ""
        yield level, f"{', '.join(listed)}{suffix}: {message}"
