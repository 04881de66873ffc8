"""What the forward pass saves for the backward pass, and in which layout.

Convolutions keep their channels last. No user sees a saved activation, so it stays that way instead of taking eager's strides.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from .fx import ancestors, base_of, call
from .logits import avoid_saving_logits
from .recompute import overwritten_in, prefer_recomputing
from .wide_gradients import widen_gradients

aten = torch.ops.aten

ONLY_SAVED = "symfuse_only_saved"
"""In the `meta` of an input of the backward pass whose memory nothing else holds."""

_VECTOR_CHANNELS = 8


def split(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's two passes."""
    output_count = options["num_fwd_outputs"]
    needed_forward = ancestors(joint.graph.output_node().args[0][:output_count])
    overwritten = overwritten_in(joint.graph)
    avoid_saving_logits(joint.graph, needed_forward, overwritten)
    prefer_recomputing(joint.graph, needed_forward, overwritten)
    joint.recompile()
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    _mark_only_saved(forward, backward, output_count)
    widen_gradients(backward.graph)
    _interleave_images(forward, backward, output_count)
    return forward, backward


def _mark_only_saved(forward: GraphModule, backward: GraphModule, output_count: int) -> None:
    results = forward.graph.output_node().args[0]
    users_own = {base_of(node) for node in results[:output_count] if isinstance(node, Node)}
    bases = {node.name: base_of(node) for node in results[output_count:]}
    for given in backward.graph.find_nodes(op="placeholder"):
        base = bases.get(given.name)
        given.meta[ONLY_SAVED] = base is not None and base.op == "call_function" and base not in users_own


def _interleave_images(forward: GraphModule, backward: GraphModule, output_count: int) -> None:
    """Each pass converts a saved image with a `clone`, which within one of our parts moves nothing."""
    images = _images(forward)
    output = forward.graph.output_node()
    results = list(output.args[0])
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for position in range(output_count, len(results)):
        saved = results[position]
        if saved not in images or saved.name not in placeholders or results.count(saved) > 1:
            continue
        given = placeholders[saved.name]
        with forward.graph.inserting_before(output):
            results[position] = call(aten.clone.default, saved, memory_format=torch.channels_last)
        with backward.graph.inserting_after(list(placeholders.values())[-1]):
            restored = call(aten.clone.default, given, memory_format=torch.contiguous_format)
        given.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
        given.meta["val"] = results[position].meta["val"]
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def _images(forward: GraphModule) -> set[Node]:
    """The contiguous tensors that are computed as `[batch, channels, height, width]`, around convolutions."""
    around: set[Node] = set()
    for node in forward.graph.nodes:
        if node.op != "call_function" or (getattr(node.target, "is_view", False) and node.target is not aten.detach.default):
            continue
        is_convolved = any(user.target is aten.convolution.default and user.args[0] is node for user in node.users)
        follows = node.target is aten.convolution.default or not around.isdisjoint(node.all_input_nodes)
        fake = node.meta.get("val")
        if (is_convolved or follows) and (isinstance(fake, (tuple, list)) or getattr(fake, "ndim", 0) == 4):
            around.add(node)
    return {node for node in around if _is_planar(node.meta["val"])}


def _is_planar(fake: Any) -> bool:
    if not isinstance(fake, torch._subclasses.FakeTensor) or not isinstance(fake.shape[1], int):
        return False
    return fake.shape[1] % _VECTOR_CHANNELS == 0 and torch._prims_common.is_contiguous_or_false(fake)
