"""Softmax, the norms, attention and the losses."""

import numpy as np
import torch
import torch.nn.functional as F
from table import Table

t = Table(__file__)


def floats(*shape: int, low: float = -2, high: float = 2) -> torch.Tensor:
    return torch.from_numpy(t.floats(*shape, low=low, high=high))


x, w, b = floats(2, 4, 3), floats(3), floats(3)
t.case("Softmax($x, 1)", x.softmax(1), x=x)
t.case("LogSoftmax($x)", x.log_softmax(-1), x=x)
t.case("LayerNorm($x, $w, $b, 0.01)", F.layer_norm(x, [3], w, b, 0.01), x=x, w=w, b=b)
t.case("RmsNorm($x, $w)", F.rms_norm(x, [3], w, 1e-6), x=x, w=w)

w, b, mean, var = floats(4), floats(4), floats(4), floats(4, low=0.5)
t.case("BatchNorm($x, $m, $v, $w, $b)", F.batch_norm(x, mean, var, w, b), x=x, m=mean, v=var, w=w, b=b)
next_mean, next_var = mean.clone(), var.clone()
y = F.batch_norm(x, next_mean, next_var, w, b, training=True, momentum=0.3)
t.case("BatchNormTraining($x, $m, $v, $w, $b, 0.3)", (y, next_mean, next_var), x=x, m=mean, v=var, w=w, b=b)
t.case("GroupNorm($x, 2, $w, $b)", F.group_norm(x, 2, w, b), x=x, w=w, b=b)
t.case("InstanceNorm($x, $w)", F.instance_norm(x, weight=w), x=x, w=w)

q, k, v, added = floats(4, 2, 3), floats(2, 3, 3), floats(2, 3, 2), floats(2, 3)
attention, seen = F.scaled_dot_product_attention, torch.ones(2, 3, dtype=torch.bool).tril(1)
t.case("Attention($q, $k, $v, $m, false, 0.5)", attention(q[:2], k, v, added, scale=0.5), q=q[:2], k=k, v=v, m=added)
t.case("Attention($q, $k, $v, None, true, None, true)", attention(q, k, v, seen, enable_gqa=True), q=q, k=k, v=v)
factors = torch.arange(q.shape[-2] * k.shape[-2], dtype=q.dtype).reshape(q.shape[-2], -1) % 3
weighted = (q[:2] @ k.mT * 0.5).softmax(-1) * factors @ v
t.case("Attention($q, $k, $v, None, false, 0.5, false, $f)", weighted, q=q[:2], k=k, v=v, f=factors)
both = attention(q[:2], k, v, scale=0.5), (q[:2] @ k.mT * 0.5).logsumexp(-1)
t.case("AttentionWithLogsumexp($q, $k, $v, None, false, 0.5)", both, q=q[:2], k=k, v=v)

x, y, p = floats(4, 3), floats(4, 3) + 1 / 256, floats(4, 3, low=0.1, high=1)
t.case("MseLoss($x, $y)", F.mse_loss(x, y), x=x, y=y)
t.case('L1Loss($x, $y, "sum")', F.l1_loss(x, y, reduction="sum"), x=x, y=y)
t.case('HuberLoss($x, $y, "none", 0.75)', F.huber_loss(x, y, reduction="none", delta=0.75), x=x, y=y)
w = floats(3, low=0.5)
binary = F.binary_cross_entropy_with_logits
t.case("BinaryCrossEntropyWithLogits($x, $p)", binary(x * 64, p), x=x * 64, p=p)
t.case('BinaryCrossEntropyWithLogits($x, $p, "mean", $w)', binary(x, p, pos_weight=w), x=x, p=p, w=w)
t.case('KlDiv($x, $p, "batchmean")', F.kl_div(x, p, reduction="batchmean"), x=x, p=p)
t.case("KlDiv($x, $p)", np.float64(-1), gradient=False, x=np.array([-np.inf, 2]), p=np.array([0.0, 1]))

labels, some = torch.tensor([2, 0, 1, 2]), torch.tensor([2, -100, 0, 2])
t.case("CrossEntropy($x, $l)", F.cross_entropy(x, labels), x=x, l=labels)
t.case(
    'CrossEntropy($x, $l, "mean", -100, 0.2, $w)', F.cross_entropy(x, some, w, label_smoothing=0.2), x=x, l=some, w=w
)
t.case('CrossEntropy($x, $l, "none", 2)', F.cross_entropy(x, labels, ignore_index=2, reduction="none"), x=x, l=labels)
t.case('NllLoss($x, $l, "mean", -100)', F.nll_loss(x, some), x=x, l=some)
t.save()
