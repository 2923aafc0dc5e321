"""A GPT in plain PyTorch, written from the flags' documentation. It shares no code with ours."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.harness import EOD


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


@dataclass
class PlainGpt:
    """Biases, a position table, further norms and a head exist if `weights` has them."""

    weights: dict
    heads: int = 4
    groups: int = 4
    activation: object = gelu_tanh
    gated: bool = False
    rms: bool = False
    eps: float = 1e-5
    gain_offset: float = 0
    rotary_base: float | None = None
    rotary_share: float = 1.0
    rotary_neighbours: bool = False
    slopes: list | None = None
    windows: tuple = ()
    skip_from_norm: bool = False
    mask_eod: bool = False
    reset_positions: bool = False
    reset_attention: bool = False
    z_loss: float = 0

    def loss(self, samples):
        tokens, labels = samples[:, :-1], samples[:, 1:]
        logits = self.logits(tokens)
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        losses = losses + self.z_loss * logits.logsumexp(-1) ** 2
        return losses[tokens != EOD].mean() if self.mask_eod else losses.mean()

    def logits(self, tokens):
        w, index = self.weights, torch.arange(tokens.shape[1])
        start = torch.tensor([document_starts(row) for row in tokens.tolist()])
        visible = (index[None, :] <= index[:, None]).expand(len(tokens), -1, -1)
        if self.reset_attention:
            visible = visible & (start[:, :, None] == start[:, None, :])
        x = w["embedding.words"][tokens]
        if "embedding.norm.weight" in w:
            gain = w["embedding.norm.weight"] + self.gain_offset
            x = F.layer_norm(x, x.shape[-1:], gain, w["embedding.norm.bias"])
        if "embedding.positions" in w:
            x = x + w["embedding.positions"][index - start if self.reset_positions else index]
        for number in range(sum(name.endswith("mlp_norm.weight") for name in w)):
            block = f"blocks.{number}"
            normed = self.norm(x, f"{block}.attention_norm")
            window = self.windows[number] if self.windows else None
            near = index[:, None] - index < (window or math.inf)
            x = (normed if self.skip_from_norm else x) + self.attention(
                normed, block, visible & near
            )
            normed = self.norm(x, f"{block}.mlp_norm")
            x = (normed if self.skip_from_norm else x) + self.mlp(normed, block)
        return self.norm(x, "head.norm") @ w.get("head.words", w["embedding.words"]).T

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x, name):
        weight = self.weights[f"{name}.weight"] + self.gain_offset
        if self.rms:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        return F.layer_norm(x, weight.shape, weight, self.weights[f"{name}.bias"], self.eps)

    def mlp(self, x, block):
        x = self.linear(x, f"{block}.mlp.up")
        x = self.activation(x[..., ::2]) * x[..., 1::2] if self.gated else self.activation(x)
        return self.linear(x, f"{block}.mlp.down")

    def attention(self, x, block, visible):
        sharing, index = self.heads // self.groups, torch.arange(x.shape[1])
        fused = self.linear(x, f"{block}.attention.qkv")
        fused = fused.view(*x.shape[:2], self.groups, sharing + 2, -1)
        outputs = []
        for head in range(self.heads):
            group = fused[:, :, head // sharing]
            query, key = group[:, :, head % sharing], group[:, :, -2]
            if f"{block}.attention.q_norm.weight" in self.weights:
                query = self.norm(query, f"{block}.attention.q_norm")
                key = self.norm(key, f"{block}.attention.k_norm")
            query, key = self.rotate(query), self.rotate(key)
            scores = query @ key.mT / math.sqrt(query.shape[-1])
            if self.slopes:
                scores = scores + self.slopes[head] * index
            outputs.append(scores.masked_fill(~visible, -math.inf).softmax(-1) @ group[:, :, -1])
        return self.linear(torch.cat(outputs, -1), f"{block}.attention.output")

    def rotate(self, x):
        if self.rotary_base is None:
            return x
        half = int(x.shape[-1] * self.rotary_share) // 2
        angles = torch.arange(x.shape[1])[:, None] / self.rotary_base ** (torch.arange(half) / half)
        if self.rotary_neighbours:
            pairs = torch.complex(x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2])
            turned = torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)
            return torch.cat([turned, x[..., 2 * half :]], -1)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def document_starts(tokens):
    starts = [0]
    for position, token in enumerate(tokens[:-1]):
        starts.append(position + 1 if token == EOD else starts[-1])
    return starts


def train_plainly(initial, batches, make_optimizer=None, clip=0.5, decay=0.01, **architecture):
    """Returns the losses, the gradient norms, the first gradients and the final weights."""
    weights = {name: tensor.clone().requires_grad_() for name, tensor in initial.items()}
    groups = [
        {"params": [w for w in weights.values() if w.ndim > 1], "weight_decay": decay},
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0},
    ]
    optimizer = make_optimizer(groups) if make_optimizer else torch.optim.AdamW(groups, lr=1e-3)
    model, losses, norms, first = PlainGpt(weights, **architecture), [], [], None
    for samples in batches:
        optimizer.zero_grad()
        loss = model.loss(torch.as_tensor(samples))
        loss.backward()
        first = first or {name: weight.grad.clone() for name, weight in weights.items()}
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), clip).item())
        losses.append(loss.item())
        optimizer.step()
    return losses, norms, first, {name: weight.detach() for name, weight in weights.items()}
