"""Megatron's sample order in plain Python, on lists. It shares no code with the product."""

import math

from numpy.random import RandomState


def split_bounds(shares, documents):
    total = shares[0] + shares[1] + shares[2]
    bounds = [0]
    for share in shares:
        bounds.append(bounds[-1] + round(share / total * documents))
    return [0] + [bound - (bounds[3] - documents) for bound in bounds[1:]]


def samples(documents, target, seq_length, seed, threshold=0.95):
    """Every sample of the index that Megatron builds for `target` samples, in order."""
    tokens = sum(map(len, documents))

    def after(epochs):
        return (epochs * tokens - 1) // seq_length

    epochs = 1
    while after(epochs) < target:
        epochs += 1
    separate = epochs > 1 and target - after(epochs - 1) < int(threshold * after(1))
    random = RandomState(seed)

    def shuffled(*parts):
        for part in parts:
            random.shuffle(part)
        return [value for part in parts for value in part]

    if separate:
        order = shuffled(documents * (epochs - 1), documents * 1)
    else:
        order = shuffled(documents * epochs)
    text = [token for document in order for token in document]
    cuts = [text[j * seq_length : (j + 1) * seq_length + 1] for j in range(after(epochs))]
    if separate:
        return shuffled(cuts[: after(epochs - 1)], cuts[after(epochs - 1) :])
    return shuffled(cuts)


def normalized(weights):
    total = 0.0
    for weight in weights:
        total += weight
    return [weight / total for weight in weights]


def deal(shares, count):
    """The (source, sample number) of each item of a blend."""
    shares, taken, items = normalized(shares), [0] * len(shares), []
    for item in range(count):
        lags = [share * max(item, 1) - got for share, got in zip(shares, taken, strict=True)]
        source = lags.index(max(lags))
        items.append((source, taken[source]))
        taken[source] += 1
    return items


def blend(sources, weights, target, seq_length, seed, threshold=0.95):
    """A blend's first `target` samples."""
    shares = normalized(weights)
    supplies = [
        samples(documents, math.ceil(target * share * 1.005), seq_length, seed, threshold)
        for documents, share in zip(sources, shares, strict=True)
    ]
    return [supplies[source][number] for source, number in deal(shares, target)]
