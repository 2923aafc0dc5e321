"""A GPT in plain PyTorch, written from the flags' documentation. It shares no code with ours."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tests.harness import EOD


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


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
    norm_position: str = "pre"
    embedding_scale: float = 1
    score_scale: float | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    #: The numbers of the blocks without rotation, from 0.
    unrotated: tuple = ()
    #: Under latent attention, the channels of a key that are not rotated.
    plain_channels: int = 0
    #: For the blocks that have a router.
    experts: object = None

    def loss(self, samples):
        tokens, labels = samples[:, :-1], samples[:, 1:]
        logits = self.logits(tokens)
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        losses = losses + self.z_loss * logits.logsumexp(-1) ** 2
        counts = (tokens != EOD) | (not self.mask_eod)
        loss = losses[counts].mean()
        return self.experts.with_losses(loss, counts) if self.experts else loss

    def logits(self, tokens):
        w, index = self.weights, torch.arange(tokens.shape[1])
        start = torch.tensor([document_starts(row) for row in tokens.tolist()])
        visible = (index[None, :] <= index[:, None]).expand(len(tokens), -1, -1)
        if self.reset_attention:
            visible = visible & (start[:, :, None] == start[:, None, :])
        x = w["embedding.words"][tokens] * self.embedding_scale
        if "embedding.projection" in w:
            x = x @ w["embedding.projection"].T
        if "embedding.norm.weight" in w:
            gain = w["embedding.norm.weight"] + self.gain_offset
            x = F.layer_norm(x, x.shape[-1:], gain, w["embedding.norm.bias"])
        if "embedding.positions" in w:
            x = x + w["embedding.positions"][index - start if self.reset_positions else index]
        for number in range(len({name.split(".")[1] for name in w if name.startswith("blocks.")})):
            block = f"blocks.{number}"
            window = self.windows[number] if self.windows else None
            near = index[:, None] - index < (window or math.inf)
            attention = partial(self.attention, block=block, visible=visible & near)
            x = self.branch(x, attention, f"{block}.attention")
            x = self.branch(x, partial(self.mlp, block=block), f"{block}.mlp")
        x = x if self.norm_position == "post" else self.norm(x, "head.norm")
        if "head.projection" in w:
            x = x @ w["head.projection"].T
        return capped(x @ w.get("head.words", w["embedding.words"]).T, self.logit_cap)

    def branch(self, x, f, name):
        if self.norm_position == "post":
            return self.norm(x + f(x), f"{name}_norm")
        normed = x if self.norm_position == "reordered" else self.norm(x, f"{name}_norm")
        y = (
            f(normed)
            if self.norm_position == "pre"
            else self.norm(f(normed), f"{name}_output_norm")
        )
        return (normed if self.skip_from_norm else x) + y

    def linear(self, x, name, expert=...):
        x, bias = x @ self.weights[f"{name}.weight"][expert].T, self.weights.get(f"{name}.bias")
        return x if bias is None else x + bias[expert]

    def norm(self, x, name):
        weight = self.weights[f"{name}.weight"] + self.gain_offset
        if self.rms:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        return F.layer_norm(x, weight.shape, weight, self.weights[f"{name}.bias"], self.eps)

    def mlp(self, x, block):
        if f"{block}.mlp.router.weight" in self.weights:
            return self.experts(self, x, f"{block}.mlp")
        return self.two_layers(x, f"{block}.mlp")

    def two_layers(self, x, name, expert=...):
        x = self.linear(x, f"{name}.up", expert)
        x = self.activation(x[..., ::2]) * x[..., 1::2] if self.gated else self.activation(x)
        return self.linear(x, f"{name}.down", expert)

    def attention(self, x, block, visible):
        if f"{block}.attention.kv_up.weight" in self.weights:
            return self.latent_attention(x, f"{block}.attention", visible)
        sharing, index = self.heads // self.groups, torch.arange(x.shape[1])
        fused = self.linear(x, f"{block}.attention.qkv")
        fused = fused.view(*x.shape[:2], self.groups, sharing + 2, -1)
        queries = self.qk_norm(fused[:, :, :, :sharing].flatten(2, 3), f"{block}.attention.q_norm")
        keys, outputs = self.qk_norm(fused[:, :, :, -2], f"{block}.attention.k_norm"), []
        for head in range(self.heads):
            group = fused[:, :, head // sharing]
            query, key = queries[:, :, head], keys[:, :, head // sharing]
            if int(block.rpartition(".")[2]) not in self.unrotated:
                query, key = self.rotate(query), self.rotate(key)
            scale = self.score_scale or 1 / math.sqrt(query.shape[-1])
            scores = capped(query @ key.mT * scale, self.score_cap)
            if self.slopes:
                scores = scores + self.slopes[head] * index
            outputs.append(scores.masked_fill(~visible, -math.inf).softmax(-1) @ group[:, :, -1])
        return self.linear(torch.cat(outputs, -1), f"{block}.attention.output")

    def latent_attention(self, x, name, visible):
        def up(latent, kind):
            if f"{name}.{kind}_latent_norm.weight" in self.weights:
                latent = self.norm(latent, f"{name}.{kind}_latent_norm")
            return self.linear(latent, f"{name}.{kind}_up").chunk(self.heads, -1)

        rank, plain = self.weights[f"{name}.kv_up.weight"].shape[1], self.plain_channels
        has_latent = f"{name}.q_down.weight" in self.weights
        queries = up(self.linear(x, f"{name}.q_down") if has_latent else x, "q")
        down, outputs = self.linear(x, f"{name}.kv_down"), []
        for query, kv in zip(queries, up(down[..., :rank], "kv"), strict=True):
            scores = query[..., :plain] @ kv[..., :plain].mT
            scores = scores + self.rotate(query[..., plain:]) @ self.rotate(down[..., rank:]).mT
            scores = scores * (self.score_scale or 1 / math.sqrt(query.shape[-1]))
            outputs.append(scores.masked_fill(~visible, -math.inf).softmax(-1) @ kv[..., plain:])
        return self.linear(torch.cat(outputs, -1), f"{name}.output")

    def qk_norm(self, heads, name):
        if (gain := self.weights.get(f"{name}.weight")) is None:
            return heads
        is_wide = len(gain) > heads.shape[-1]
        return (
            self.norm(heads.flatten(2), name).view_as(heads) if is_wide else self.norm(heads, name)
        )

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
    vectors = {name for name, w in weights.items() if w.ndim == 1 or name.endswith(".bias")}
    groups = [
        {"params": [w for n, w in weights.items() if n not in vectors], "weight_decay": decay},
        {"params": [w for n, w in weights.items() if n in vectors], "weight_decay": 0},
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
