"""Comparing a compiled function with the eager one."""

import itertools

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, device, dynamic=False, **options):
    options = {"device": device, "fallback": False} | options
    return torch.compile(function, backend="symfuse", options=options, dynamic=dynamic, fullgraph=True)


def aliasing(tensors):
    return [
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in itertools.combinations(tensors, 2)
    ]


def assert_same(function, device, *inputs, tolerance=1e-4, **options):
    """In values, dtypes, strides and aliasing, and in the gradients of the inputs that have one."""
    got, want = (tree_leaves(each(*inputs)) for each in (compiled(function, device, **options), function))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(got, want, strict=True):
        assert all(size == 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    assert aliasing(got + tensors) == aliasing(want + tensors)
    sources = [x for x in [*tensors, *getattr(function, "parameters", list)()] if x.requires_grad]
    if sources and torch.is_grad_enabled():
        losses = (sum(y.float().sin().sum() for y in outputs if y.requires_grad) for outputs in (got, want))
        gradients = (torch.autograd.grad(loss, sources, allow_unused=True) for loss in losses)
        torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)
