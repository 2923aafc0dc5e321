"""A mixture of experts in plain PyTorch, for `PlainGpt`: every expert computes every token."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F


def best(values, count):
    return sorted(range(len(values)), key=lambda index: (-values[index], index))[:count]


@dataclass
class PlainExperts:
    """It follows the steps of one run, since the bias and the global shares carry over."""

    top: int = 2
    score: str = "softmax"
    pre_softmax: bool = False
    scale: float = 1
    #: The number of groups, and how many a token may use.
    groups: tuple | None = None
    bias_rate: float | None = None
    #: The balancing losses' factors, by the number of samples in a set, or "global".
    balancing: dict = field(default_factory=dict)
    z_loss: float = 0
    biases: dict = field(default_factory=dict)
    shares: dict = field(default_factory=dict)
    #: Each step's mean of each loss over the layers, and its loads by layer.
    logged: list = field(default_factory=list)
    loads: list = field(default_factory=list)
    _seen: dict = field(default_factory=dict)

    def __call__(self, gpt, x, name):
        logits = gpt.linear(x, f"{name}.router")
        if self.score == "softmax":
            odds = logits.softmax(-1)
            scores = odds if self.pre_softmax else logits
        else:
            scores = logits.sigmoid() if self.score == "sigmoid" else F.softplus(logits) ** 0.5
            odds = scores / scores.sum(-1, keepdim=True)
        chosen = self.marked(scores + self.biases.get(name, 0), self.groups)
        weights = odds * chosen
        if not self.pre_softmax:
            weights = weights / weights.sum(-1, keepdim=True) if self.top > 1 else scores * chosen
        outputs = [gpt.two_layers(x, f"{name}.experts", e) for e in range(logits.shape[-1])]
        y = self.scale * (torch.stack(outputs, -1) * weights[:, :, None]).sum(-1)
        self._seen[name] = logits, odds, chosen
        if f"{name}.shared.up.weight" not in gpt.weights:
            return y
        gate = gpt.weights.get(f"{name}.shared_gate")
        gate = 1 if gate is None else (x @ gate.T).sigmoid()
        return y + gate * gpt.two_layers(x, f"{name}.shared")

    def marked(self, scores, groups=None):
        marks = torch.zeros_like(scores)
        for row, own in zip(scores.flatten(0, 1).tolist(), marks.flatten(0, 1), strict=True):
            if groups:
                size = len(row) // groups[0]
                parts = [sorted(row[first : first + size]) for first in range(0, len(row), size)]
                kept = best([sum(part[-(self.top // groups[1]) :]) for part in parts], groups[1])
                row = [x if e // size in kept else -1e9 for e, x in enumerate(row)]
            own[best(row, self.top)] = 1
        return marks

    def with_losses(self, loss, counts):
        """The same value, with the gradient of the routers' losses too. It ends the step."""
        terms, loads = dict.fromkeys((*self.balancing, "z"), 0), []
        for name, (logits, odds, chosen) in self._seen.items():
            experts, wished = logits.shape[-1], self.marked(odds) * counts[..., None]
            terms["z"] += logits.logsumexp(-1)[counts].square().mean()
            for kind in self.balancing:
                if kind == "global":
                    shares = self.shares.get(name, torch.ones(experts) / experts)
                    terms[kind] += experts * shares @ odds[counts].mean(0)
                    continue
                for p, f, own in zip(*(x.split(kind) for x in (odds, wished, counts)), strict=True):
                    of_set = experts * f[own].mean(0) / self.top @ p[own].mean(0)
                    terms[kind] += of_set * own.sum() / counts.sum()
            loads.append(load := chosen[counts].sum(0))
            self.shares[name] = wished.sum((0, 1)) / wished.sum()
            step = (self.bias_rate or 0) * (load.mean() - load).sign()
            self.biases[name] = self.biases.get(name, 0) + step
        self.logged.append({kind: term.item() / len(loads) for kind, term in terms.items()})
        self.loads.append(torch.stack(loads))
        factors = self.balancing | {"z": self.z_loss}
        total = sum(terms[kind] * factor for kind, factor in factors.items())
        return loss + (total - total.detach())
