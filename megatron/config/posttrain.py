"""Post-training takes the flags of pretraining, and these."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from megatron.config.engine import Rollouts
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name
from megatron.config.records import RecordsConfig
from megatron.config.rollouts import GroupConfig, PolicyConfig, RewardsConfig, RolloutConfig
from megatron.config.training import TrainConfig


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Config):
    """LoRA."""

    lora_rank: int = flag(
        "Freeze the blocks' matrices, and train adapters of this rank. 0 trains all.",
        0,
        at_least=0,
        at_most=4096,
    )
    lora_alpha: float = flag("An adapter's output is scaled by this over the rank.", 32.0, above=0)
    lora_lr: float = flag(
        "The adapters' peak learning rate. It follows the schedule of --lr.", 1e-4, above=0
    )
    lora_targets: tuple[str, ...] = flag(
        "Adapt the linear layers whose names hold one of these, as in attention.qkv or mlp. A "
        "mixture's experts are adapted only by a part that names them, such as experts.",
        ("blocks",),
        metavar="PART",
    )
    only_optimize_lora: bool = flag("With LoRA, also freeze embeddings, norms and biases.", False)

    def check(self) -> None:
        if not self.lora_rank and (given := self.set_flags(*dict(self.flags()))):
            raise UserError(f"{given[0]} needs --lora-rank, or all weights would train. Add it.")


@dataclass(frozen=True, kw_only=True)
class PostTrainConfig(TrainConfig):
    """The settings that all steps of post-training share."""

    #: Which share of --stage-split is this command's.
    stage: ClassVar[int]
    #: DeepSpeed-Chat's defaults. They replace pretraining's, and the pretrained model's values.
    defaults: ClassVar[dict[str, Any]] = {
        "adam_beta2": 0.95,
        "weight_decay": 0.0,
        "lr_decay_style": "cosine",
        "split": "98,2,0",
        "eval_iters": 10,
        "log_interval": 10,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }

    records: RecordsConfig
    lora: LoraConfig

    def _work(self) -> dict[str, Any]:
        return {"rows_a_sample": 2}

    def check(self) -> None:
        super().check()
        if self.checkpoint.pretrained_checkpoint is None:
            raise UserError("add the required --pretrained-checkpoint.")
        if self.checkpoint.finetune and self.checkpoint.load:
            raise UserError("drop --finetune, and name --load's folder in --pretrained-checkpoint.")
        if self.data.mock_data or self.data.dataloader_type != "single":
            name = "--mock-data" if self.data.mock_data else "--dataloader-type"
            raise UserError(f"{name} belongs to pretraining. Drop it.")
        if self.lora.lora_rank and self.learning_rate.lr == 0:
            raise UserError("--lora-lr follows the schedule of --lr, which is 0. Raise it.")

    def unused_flags(self) -> list[str]:
        always_on = self.data.set_flags(
            "eod_mask_loss", "reset_position_ids", "reset_attention_mask"
        )
        frozen = ("decoupled_lr", "decoupled_min_lr") * self.lora.only_optimize_lora
        unused = always_on + self.data.set_flags("sample_order")
        return super().unused_flags() + unused + self.learning_rate.set_flags(*frozen)

    def notices(self) -> list[str]:
        if not (self.lora.lora_rank and self.model.experts):
            return []
        bias = ", their expert bias" * self.model.moe_router_enable_expert_bias
        targets = " ".join(self.lora.lora_targets)
        hint = f" For adapters on the experts, use --lora-targets {targets} experts."
        return [
            f"LoRA freezes the routers{bias} and the experts." + hint * ("experts" not in targets)
        ]


@dataclass(frozen=True, kw_only=True)
class SupervisionConfig(Config):
    """Supervision."""

    train_on_prompts: bool = flag("Put loss on every token, not only on the answers.", False)
    sft_only_data_path: tuple[Path, ...] = flag("More files for SFT, used whole, not by stage.", ())


@dataclass(frozen=True, kw_only=True)
class SftConfig(PostTrainConfig):
    """Fine-tune on chats, on prompts with their answers, or on texts."""

    command, stage = "sft", 0
    #: Only SFT keeps the pretrained model's dropout.
    defaults: ClassVar[dict[str, Any]] = {
        k: v for k, v in PostTrainConfig.defaults.items() if "dropout" not in k
    } | {"lr": 9.65e-6}

    supervision: SupervisionConfig

    def _work(self) -> dict[str, Any]:
        return {"document_masks": (True,)}


@dataclass(frozen=True, kw_only=True)
class RankingConfig(Config):
    """Ranking."""

    reward_loss: Literal["scores", "tokens"] = flag(
        "Compare the answers' final scores, or those at each token after they part.", "scores"
    )


@dataclass(frozen=True, kw_only=True)
class RewardConfig(PostTrainConfig):
    """Train a reward model on records with `prompt`, `chosen` and `rejected`."""

    command, stage = "reward", 1
    defaults: ClassVar[dict[str, Any]] = PostTrainConfig.defaults | {"lr": 5e-5}

    ranking: RankingConfig


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(Config):
    """Preference."""

    dpo_beta: float = flag("DPO's beta. Higher stays nearer the starting model.", 0.1, above=0)


@dataclass(frozen=True, kw_only=True)
class DpoConfig(PostTrainConfig):
    """Optimize preferences directly, on records with `prompt`, `chosen` and `rejected`."""

    command, stage = "dpo", 1
    defaults: ClassVar[dict[str, Any]] = PostTrainConfig.defaults | {"lr": 1e-6, "lora_lr": 1e-5}

    preference: PreferenceConfig


@dataclass(frozen=True, kw_only=True)
class RlConfig(PostTrainConfig):
    """The settings that PPO and GRPO share."""

    stage = 2

    policy: RolloutConfig
    rewards: RewardsConfig

    @property
    def reward_seconds(self) -> float:
        return self.rewards.reward_timeout or self._seconds_to_hang / 3

    def _work(self) -> dict[str, Any]:
        policy = self.policy
        counts = policy.per_device_generation_batch_size, policy.generation_batches, policy.passes
        rollouts = Rollouts(*policy.lengths(self.batch.seq_length), *counts)
        # PPO's pretraining mix has document masks.
        work = {"decodes": True, "document_masks": (False, True)}
        return work | {"name": "actor", "rollouts": rollouts}

    def check(self) -> None:
        super().check()
        prompt, answer = self.policy.lengths(length := self.batch.seq_length)
        if min(prompt, answer) < 1 or prompt + answer > length:
            raise UserError(
                f"--max-prompt-seq-len {prompt} and --max-answer-seq-len {answer} must be positive "
                f"and fit into --seq-length {length}. Change one of the three."
            )
        noises = "hidden_dropout", "attention_dropout", "moe_input_jitter_eps"
        if noise := next((name for name in noises if getattr(self.model, name)), None):
            raise UserError(
                f"with {flag_name(noise)}, an answer's probability would change without "
                "an update. Drop the flag."
            )
        if self.reward_seconds > self._seconds_to_hang / 2:
            raise UserError(
                f"the other ranks would not wait for --reward-timeout {self.reward_seconds:g}. "
                f"Use --distributed-timeout-minutes {math.ceil(self.reward_seconds / 30)} or more."
            )

    def unused_flags(self) -> list[str]:
        return [name for name in super().unused_flags() if name not in self._for_the_reward_model()]

    def notices(self) -> list[str]:
        notice = "The actor is dense, so these act only if the reward model has experts: "
        flags = self._for_the_reward_model()
        return super().notices() + [notice + " ".join(flags)] * bool(flags)

    @property
    def _seconds_to_hang(self) -> float:
        return 60 * self.launch.distributed_timeout_minutes

    def _for_the_reward_model(self) -> list[str]:
        if self.model.experts or not self.rewards.reward_checkpoint:
            return []
        return self.parallel.set_flags("expert_model_parallel_size", "expert_tensor_parallel_size")


@dataclass(frozen=True, kw_only=True)
class PpoConfig(RlConfig):
    """Train a model by PPO against its rewards, on records with `prompt` or `messages`."""

    command = "ppo"
    defaults: ClassVar[dict[str, Any]] = PostTrainConfig.defaults | {
        "lr": 9.65e-6,
        "log_interval": 1,
    }

    policy: PolicyConfig

    @property
    def critic_lora(self) -> LoraConfig:
        if (rank := self.policy.critic_lora_rank) is None:
            return self.lora
        return replace(self.lora, lora_rank=rank) if rank else LoraConfig()

    def _work(self) -> dict[str, Any]:
        ema_decay = self.policy.ema_decay if self.policy.enable_ema else None
        return super()._work() | {"ema_decay": ema_decay}

    def check(self) -> None:
        super().check()
        if self.policy.critic_lr and self.learning_rate.lr == 0:
            raise UserError("--critic-lr follows the schedule of --lr, which is 0. Raise it.")


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RlConfig):
    """Train a model by GRPO, with PPO's records and rewards. --global-batch-size counts answers."""

    command = "grpo"
    defaults: ClassVar[dict[str, Any]] = PostTrainConfig.defaults | {
        "lr": 1e-6,
        "lora_lr": 1e-5,
        "log_interval": 1,
        "global_batch_size": 64,
        "per_device_generation_batch_size": 64,
    }

    policy: GroupConfig

    @property
    def has_reference_model(self) -> bool:
        """If only adapters train, the actor without them is the reference."""
        return self.policy.beta > 0 and not self.lora.only_optimize_lora

    def check(self) -> None:
        super().check()
        batch, group = self.batch, self.policy.num_generations
        sizes = [batch.global_batch_size, *(batch.rampup_batch_size or ())[:2]]
        for size in filter(None, [*sizes, *(step.size for step in batch.steps)]):
            if size * self.policy.generation_batches % group:
                raise UserError(
                    f"batches of {size} answers hold no whole groups of --num-generations {group}. "
                    f"Make --global-batch-size, and any steps towards it, multiples of {group}."
                )

    def unused_flags(self) -> list[str]:
        idle = [] if self.has_reference_model else ["offload_reference_model"]
        return super().unused_flags() + self.policy.set_flags(*idle)

    def notices(self) -> list[str]:
        notices, highest = super().notices(), self.policy.upper_epsilon
        if self.policy.loss_type == "cispo" and highest <= 1:
            notices.append(
                f"As in TRL, cispo holds the ratio itself to --epsilon-high, here {highest:g}, so "
                "it clips nearly every token. A usual value is 5."
            )
        return notices


KINDS: dict[str, type[PostTrainConfig]] = {
    kind.command: kind for kind in (SftConfig, RewardConfig, DpoConfig, PpoConfig, GrpoConfig)
}


@dataclass(frozen=True, kw_only=True)
class RlhfConfig(Config):
    """Run sft, reward and ppo, each into its own folder under --save. It takes all their flags."""

    sft_flags: str = flag("Flags for SFT alone, in quotes.", "", metavar="FLAGS")
    reward_flags: str = flag("Flags for the reward model alone, in quotes.", "", metavar="FLAGS")
    ppo_flags: str = flag("Flags for PPO alone, in quotes.", "", metavar="FLAGS")
