"""Which nodes of an FX graph share their memory."""

import operator

from torch.fx import Node

from .registry import operators

_UNDECLARED_VIEWS = set(operators("_unsafe_view unsafe_split.Tensor unsafe_split_with_sizes"))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in _UNDECLARED_VIEWS or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node
