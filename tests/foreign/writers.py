"""Writes a model's state as Megatron and DeepSpeed would, in plain torch, apart from our readers.

The real code's files are in test_shared_runs.py and tests/megatron_core. These writers reach the
variants that cannot be made here: deepspeedai's fork, Transformer Engine, and older versions.
"""

import argparse
import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.distributed.checkpoint import filesystem, metadata

MOMENTS = "exp_avg", "exp_avg_sq"
WORDS, HEAD = "embedding.words", "head.words"
OLD = {
    "attention_norm.": "input_layernorm.",
    "attention.qkv.": "self_attention.query_key_value.",
    "attention.output.": "self_attention.dense.",
    "mlp_norm.": "post_attention_layernorm.",
    "mlp.up.": "mlp.dense_h_to_4h.",
    "mlp.down.": "mlp.dense_4h_to_h.",
}
#: With Transformer Engine, in the order of its parameters.
CORE = {
    "attention.output.": "self_attention.linear_proj.",
    "attention_norm.": "self_attention.linear_qkv.layer_norm_",
    "attention.qkv.": "self_attention.linear_qkv.",
    "attention.q_norm.": "self_attention.q_layernorm.",
    "attention.k_norm.": "self_attention.k_layernorm.",
    "mlp_norm.": "mlp.linear_fc1.layer_norm_",
    "mlp.up.": "mlp.linear_fc1.",
    "mlp.down.": "mlp.linear_fc2.",
}


#: Megatron's legacy model on Transformer Engine's own layer.
ENGINE = {
    "attention_norm.": "self_attention.layernorm_qkv.layer_norm_",
    "attention.qkv.": "self_attention.layernorm_qkv.",
    "attention.output.": "self_attention.proj.",
    "mlp_norm.": "layernorm_mlp.layer_norm_",
    "mlp.up.": "layernorm_mlp.fc1_",
    "mlp.down.": "layernorm_mlp.fc2_",
}


@dataclass
class Address:
    numel: int
    start: int


@dataclass
class Saved:
    """A run as it is to be stored. `state` has whole tensors, by kind and then by our names."""

    state: dict
    args: dict
    iteration: int = 3
    tp: int = 1
    pp: int = 1
    dp: int = 1
    dtype: torch.dtype = torch.float32
    version: float = 3.0
    header: dict = field(default_factory=dict)
    #: Beside Adam's state, such as a loss scaler's.
    extras: dict = field(default_factory=dict)

    @property
    def names(self):
        return list(self.state["weight"])

    @property
    def is_gated(self):
        return self.args.get("swiglu") or self.args.get("glu_activation")

    def top(self):
        layout = {"tensor_model_parallel_size": self.tp, "pipeline_model_parallel_size": self.pp}
        args = argparse.Namespace(**layout, data_parallel_size=self.dp, **self.args)
        top = {"args": args, "iteration": self.iteration, "checkpoint_version": self.version}
        return top | self.header

    def shard(self, kind, name, rank):
        """What a TP rank holds. The kind `model` is the weight in the type it computes with."""
        whole = self.state["weight" if kind == "model" else kind]
        x = whole[name if name in whole else WORDS].to(self.dtype if kind == "model" else None)
        if name in (WORDS, HEAD):
            step = self.args["make_vocab_size_divisible_by"] * self.tp
            x = torch.cat([x, x.new_full((-len(x) % step, x.shape[1]), 9)])
        if ".up." in name and self.is_gated:
            gate, up = (half.chunk(self.tp)[rank] for half in (x[0::2], x[1::2]))
            return torch.cat([up, gate] if "glu_activation" in self.args else [gate, up])
        if (dim := split_dim(name)) is not None:
            x = x.chunk(self.tp, dim)[rank]
        if ".qkv." in name and self.version < 2:
            heads = x.unflatten(0, (self.args["num_attention_heads"] // self.tp, 3, -1))
            x = (heads.transpose(1, 2) if self.version else heads.transpose(0, 1)).flatten(0, 2)
        return x.clone(memory_format=torch.contiguous_format)

    def stage(self, number, stages, parts):
        """Our names for a stage's weights, in their order, and its first block."""
        count = self.args["num_layers"] // stages
        names = [n for n in self.names if n.startswith("embedding.") and number == 0]
        for block in range(number * count, (number + 1) * count):
            for part in parts:
                names += [n for n in self.names if n.startswith(f"blocks.{block}.{part}")]
        if number == stages - 1:
            names += [n for n in self.names if n.startswith("head.norm")]
            names += [HEAD] * (HEAD in self.names or stages > 1)
        return names, number * count


def split_dim(name):
    if name in (WORDS, HEAD) or ".qkv." in name or ".up." in name:
        return 0
    return 1 if name.endswith(("output.weight", "down.weight")) else None


def in_block(name, parts):
    _, number, rest = name.split(".", 2)
    ours = next(part for part in parts if rest.startswith(part))
    return int(number), rest.replace(ours, parts[ours])


def outside(name):
    return {
        WORDS: "word_embeddings.weight",
        "embedding.positions": "position_embeddings.weight",
        HEAD: "output_layer.weight",
    }.get(name) or name.replace("embedding.", "word_embeddings.").replace("head.n", "final_layern")


def plain_name(name, parts=OLD, first=0):
    if not name.startswith("blocks."):
        return outside(name)
    number, rest = in_block(name, parts)
    return f"encoder.layers.{number - first}.{rest}"


def groups_of(saved, names):
    dims = {name: saved.shard("weight", name, 0).ndim for name in names}
    return [[n for n in names if dims[n] > 1], [n for n in names if dims[n] == 1]]


def adam(states, sizes, step):
    """torch's state dictionary, for groups of so many tensors."""
    numbers = iter(range(len(states)))
    groups = [{"params": [next(numbers) for _ in range(size)], "step": step} for size in sizes]
    return {"state": dict(enumerate(states)), "param_groups": groups}


def by_index(saved, names, rank):
    groups = groups_of(saved, names)
    states = [{k: saved.shard(k, n, rank) for k in MOMENTS} for group in groups for n in group]
    masters = [[saved.shard("weight", n, rank) for n in group] for group in groups]
    return adam(states, map(len, groups), saved.iteration), masters


def flat(saved, kind, names, rank):
    return torch.cat([torch.empty(0), *(saved.shard(kind, n, rank).flatten() for n in names)])


def buckets(saved, kind, names, rank, size=500):
    """The distributed optimizer's: in reverse, each weight aligned, and cut once full."""
    done = [torch.empty(0)]
    for name in reversed(names):
        if len(done[-1]) >= size:
            done.append(torch.empty(0))
        padding = torch.zeros(-len(done[-1]) % 64)
        done[-1] = torch.cat([done[-1], padding, saved.shard(kind, name, rank).flatten()])
    return done


def save(content, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)


def write_legacy(folder, saved, parts=OLD, chunks=1, distributed=False, zipped=True, padded=False):
    path = Path(folder, f"iter_{saved.iteration:07d}")
    for stage in range(saved.pp):
        held = [saved.stage(c * saved.pp + stage, chunks * saved.pp, parts) for c in range(chunks)]
        for rank in range(saved.tp):
            content, home = saved.top(), path / f"mp_rank_{rank:02d}"
            home = home.with_name(f"{home.name}_{stage:03d}") if saved.pp > 1 else home
            for chunk, (names, first) in enumerate(held):
                model = {plain_name(n, parts, first): saved.shard("model", n, rank) for n in names}
                model["encoder.layers.0.mlp._extra_state"] = io.BytesIO(b"scales")
                content[f"model{chunk if chunks > 1 else ''}"] = {"language_model": model}
            inner, masters = by_index(saved, [n for names, _ in held for n in names], rank)
            content["optimizer"] = inner
            if distributed:
                content["optimizer"] = {"optimizer": {"param_groups": inner["param_groups"]}}
                kinds = {"param": "weight"} | {kind: kind for kind in MOMENTS}
                buffers = [
                    {k: torch.cat(buckets(saved, kind, names, rank)) for k, kind in kinds.items()}
                    for names, _ in held
                ]
                dtypes = saved.dtype, torch.float32
                state = {n: {dtypes: b} for n, b in enumerate(buffers)}
                if padded:  # Up to 0.6 each bucket is a tensor of its own, padded for the DP ranks.
                    ((names, _),) = held
                    sizes = [*map(len, buckets(saved, "weight", names, rank))]
                    for key, x in buffers[0].items():
                        buffers[0][key] = [torch.cat([b, b[:5]]) for b in x.split(sizes)]
                    state["per_bucket_numel_unpadded"] = [{dtypes: sizes}]
                save(state, home / "distrib_optim.pt")
            elif saved.dtype != torch.float32:
                content["optimizer"] = {"optimizer": inner, "fp32_from_fp16_params": masters}
            content["optimizer"] |= saved.extras
            save(content, home / "model_optim_rng.pt", _use_new_zipfile_serialization=zipped)
    Path(folder, "latest_checkpointed_iteration.txt").write_text(str(saved.iteration))
    return path


def pipe_name(saved, name, gap):
    """Its layer's number in DeepSpeed's pipeline, and its name there."""
    if name.startswith("blocks."):
        number, rest = in_block(name, OLD)
        return number + 2 + gap, rest
    norm = saved.args["num_layers"] + 2 + 2 * gap
    if name == HEAD:
        return norm + 1, "lm_head.weight"
    return (norm, name.split(".")[-1]) if name.startswith("head.") else (1, outside(name))


def optimizer_name(saved, name, gap, is_pipeline=True):
    if not is_pipeline:
        return f"module.language_model.{plain_name(name)}"
    number, rest = pipe_name(saved, name, gap)
    return (
        f"tied_modules.embed.{rest}"
        if number == 1 and HEAD not in saved.names
        else f"{number}.{rest}"
    )


def write_deepspeed(folder, saved, gap=True, optimizer="mapped", is_pipeline=True):
    """`optimizer` is mapped, shapes or elastic under ZeRO, and fused or plain at stage 0."""
    path = Path(folder, f"global_step{saved.iteration}")
    for rank in range(saved.tp):
        layers = {}
        for name in saved.names if is_pipeline else ():
            number, rest = pipe_name(saved, name, gap)
            layers.setdefault(number, {})[rest] = saved.shard("model", name, rank)
        for number, layer in layers.items():
            save(layer, path / f"layer_{number:02d}-model_{rank:02d}-model_states.pt")
        for stage in range(saved.pp):
            names, _ = saved.stage(stage, saved.pp, OLD)
            if HEAD in names and HEAD not in saved.names:
                names = [n for n in saved.names if n.startswith("embedding.")] + names[:-1]
            module = {plain_name(n): saved.shard("model", n, rank) for n in names}
            content = saved.top() | {"module": None if is_pipeline else {"language_model": module}}
            groups, ranks = groups_of(saved, names), f"mp_rank_{stage * saved.tp + rank:02d}"
            whole = {k: [flat(saved, k, group, rank) for group in groups] for k in saved.state}
            shapes = [
                {
                    optimizer_name(saved, n, gap, is_pipeline): saved.shard("weight", n, rank).shape
                    for n in group
                }
                for group in groups
            ]
            if optimizer == "plain":
                content["optimizer"] = by_index(saved, names, rank)[0]
            elif optimizer == "fused":
                states = [{k: whole[k][group] for k in MOMENTS} for group in range(2)]
                inner = adam(states, (1, 1), saved.iteration)
                state = {"optimizer_state_dict": inner, "fp32_groups_flat": whole["weight"]}
                content["optimizer"] = state | saved.extras
            else:
                content["param_shapes"] = None if optimizer == "mapped" else shapes
                for dp in range(saved.dp):
                    state = partition(saved, whole, shapes, dp, optimizer) | saved.extras
                    name = f"zero_pp_rank_{dp}_{ranks}_optim_states.pt"
                    save({"optimizer_state_dict": state}, path / name)
            save(content, path / f"{ranks}_model_states.pt")
    Path(folder, "latest").write_text(path.name)
    return path


def partition(saved, whole, shapes, dp, style):
    sizes = [-(-len(group) // saved.dp) for group in whole["weight"]]
    own = {
        kind: [x[dp * n : (dp + 1) * n].clone() for x, n in zip(groups, sizes, strict=True)]
        for kind, groups in whole.items()
    }
    states = [{k: own[k][g] for k in MOMENTS} | {"step": saved.iteration} for g in range(2)]
    state = {
        "single_partition_of_fp32_groups": own["weight"],
        "base_optimizer_state": states
        if style == "elastic"
        else adam(states, (1, 1), saved.iteration),
        "partition_count": saved.dp if style == "elastic" else [saved.dp] * 2,
    }
    if style == "mapped":
        state["param_slice_mappings"] = mappings = [{}, {}]
        for mapping, group, size in zip(mappings, shapes, sizes, strict=True):
            end = -dp * size
            for name, shape in group.items():
                start, end = max(end, 0), end + shape.numel()
                if (numel := min(end, size) - start) > 0:
                    mapping[name] = Address(numel, start)
    return state


def write_universal(folder, saved, gap=True, sub_params=False):
    path = Path(folder, f"global_step{saved.iteration}_universal")
    for name in saved.names:
        home = path / "zero" / optimizer_name(saved, name, gap)
        for kind in saved.state:
            shards, dim = (
                [saved.shard(kind, name, rank) for rank in range(saved.tp)],
                split_dim(name),
            )
            content = {"param": shards[0] if dim is None else torch.cat(shards, dim)}
            if sub_params and ".up." in name and saved.is_gated:
                halves = [shard.chunk(2)[half] for half in (0, 1) for shard in shards]
                content = {"param": torch.cat(halves), "param_n_sub_params": 2}
            save(content, home / f"{'fp32' if kind == 'weight' else kind}.pt")
        save(torch.tensor(float(saved.iteration)), home / "step.pt")
    save(saved.top(), path / "mp_rank_00_model_states.pt")
    Path(folder, "latest_universal").write_text(path.name)
    return path


class Chunks:
    """The files of torch.distributed.checkpoint, and the index of what is in them."""

    def __init__(self, path):
        self.path, self.entries, self.places = path, {}, {}
        path.mkdir(parents=True)

    def add(self, rank, key, value, offsets=None, sizes=None):
        buffer, name = io.BytesIO(), f"__{rank}_0.distcp"
        torch.save(value, buffer)
        with (self.path / name).open("ab") as file:
            place = filesystem._StorageInfo(name, file.tell(), file.write(buffer.getvalue()))
        self.places[metadata.MetadataIndex(key, offsets)] = place
        if offsets is None:
            self.entries[key] = metadata.BytesStorageMetadata()
            return
        blank = metadata.TensorStorageMetadata(metadata.TensorProperties(), [0] * len(sizes), [])
        entry = self.entries.setdefault(key, blank)
        entry.chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
        entry.size = torch.Size(map(max, entry.size, map(sum, zip(offsets, sizes, strict=True))))

    def close(self):
        index = metadata.Metadata(self.entries, storage_data=self.places)
        (self.path / ".metadata").write_bytes(pickle.dumps(index))


def write_torch_dist(folder, saved, flat_state=False, stacked=True, common_file=True):
    files = Chunks(Path(folder, f"iter_{saved.iteration:07d}"))
    prefixes = {"model": ""}
    if not flat_state:
        prefixes |= {
            k: f"chained_0.optimizer.state.{k.replace('weight', 'fp32_param')}."
            for k in saved.state
        }
    for stage in range(saved.pp):
        names, _ = saved.stage(stage, saved.pp, CORE)
        for rank in range(saved.tp):
            writer = stage * saved.tp + rank
            for name in (
                n for n in names if n in saved.names and (split_dim(n) is not None or not rank)
            ):
                key, layer = plain_name(name, CORE).replace("encoder", "decoder"), ()
                if stacked and name.startswith("blocks."):
                    number, rest = in_block(name, CORE)
                    key, layer = f"decoder.layers.{rest}", (number,)
                for kind, prefix in prefixes.items():
                    halves = saved.shard(kind, name, rank).chunk(
                        2 if saved.is_gated and ".up." in name else 1
                    )
                    for half, x in enumerate(halves):
                        at = [0] * x.ndim
                        at[split_dim(name) or 0] = (half * saved.tp + rank) * x.shape[
                            split_dim(name) or 0
                        ]
                        files.add(
                            writer,
                            prefix + key,
                            x.clone(),
                            (*layer, *at),
                            (*[1] * len(layer), *x.shape),
                        )
            for kind in saved.state if flat_state else ():
                for number, bucket in enumerate(buckets(saved, kind, names, rank)):
                    key = f"optimizer.distributed.dp_group_idx_{writer}.gbuf_idx_0"
                    key += f".dtype_(torch.bfloat16, torch.float32).bucket_idx_{number}"
                    start = 0
                    for x in bucket.chunk(saved.dp):
                        files.add(
                            writer,
                            f"{key}.{kind.replace('weight', 'param')}",
                            x.clone(),
                            (start,),
                            x.shape,
                        )
                        start += len(x)
    files.add(0, "decoder.layers.mlp._extra_state/shard_0_1", [None])
    common = saved.top() | {
        "optimizer": {"param_groups": [{"step": saved.iteration}]} | saved.extras
    }
    if common_file:
        torch.save(common, files.path / "common.pt")
    else:
        files.add(0, "common_state/shard_0_1", [common])
    files.close()
    Path(folder, "latest_checkpointed_iteration.txt").write_text(str(saved.iteration))
    return files.path
