"""Looking at the nodes of an FX graph, and adding to them."""

import math
import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .registry import operators

_UNDECLARED_VIEWS = set(operators("_unsafe_view unsafe_split.Tensor unsafe_split_with_sizes"))
_ALIASES = set(operators("detach alias"))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in _UNDECLARED_VIEWS or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()


def reads_elementwise(user: Node) -> bool:
    """Whether it is elementwise, or only hands its argument on to such nodes."""
    return all(map(reads_elementwise, user.users)) if user.target in _ALIASES else is_elementwise(user)


def ancestors(nodes: Iterable[Any], stop: Container[Node] = ()) -> set[Node]:
    """Those of `nodes` that are nodes, and all that they need, short of those to `stop` at."""
    found, queue = set(), [node for node in nodes if isinstance(node, Node)]
    while queue:
        if (node := queue.pop()) not in found and node not in stop:
            found.add(node)
            queue += node.all_input_nodes
    return found


def mutated_inputs(graph: Graph) -> list[Node]:
    return [write.args[0] for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)]


def hinted_bytes(node: Node) -> int:
    """At the sizes that the graph was traced with, and without a guard on them. A size that depends on data counts as 1."""
    fake = node.meta["val"]
    return math.prod(it if isinstance(it, int) else it.node.hint or 1 for it in fake.shape) * fake.element_size()


def call(op: Any, first: Node, *rest: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, with its fake value."""
    node = first.graph.call_function(op, (first, *rest), kwargs)
    with first.meta["val"].fake_mode:
        node.meta["val"] = op(*map_arg(node.args, lambda it: it.meta["val"]), **kwargs)
    return node
