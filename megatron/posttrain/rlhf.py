"""SFT, the reward model and PPO, one after another."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from megatron.checkpoint.folder import checkpoint_path
from megatron.config.errors import UserError
from megatron.config.flags.posttrain_commands import Given
from megatron.config.posttrain import PostTrainConfig, PpoConfig, RewardConfig, SftConfig
from megatron.data.nodes import exists
from megatron.launch.failures import reported_once_a_machine
from megatron.posttrain.entry import preflight, run_step
from megatron.posttrain.settings import read_step
from megatron.training.job import TrainingJob, prepare
from megatron.training.saving import INTERRUPTED


def run_rlhf(steps: Mapping[type[PostTrainConfig], Given], environ: Mapping[str, str]) -> None:
    sft, reward = steps[SftConfig], steps[RewardConfig]
    with reported_once_a_machine(environ):
        # The models that PPO starts from are yet to be made, but will have the shapes of these.
        bases = _ppo_models(sft.get("pretrained_checkpoint"), reward.get("pretrained_checkpoint"))
        jobs = {
            kind: _preflight(kind, given | (bases if kind is PpoConfig else {}), environ)
            for kind, given in steps.items()
        }
    behind = [kind.command for kind in (SftConfig, RewardConfig) if not _is_done(jobs[kind])]
    if behind and jobs[PpoConfig].resume.checkpoint:
        raise UserError(
            f"{behind[0]} has iterations left, but PPO has already started from it. Move "
            f"{steps[PpoConfig]['save']} away to redo PPO, or undo the change of flags."
        )
    marker, speaks = sft["save"].parent / INTERRUPTED, jobs[SftConfig].launch.rank == 0
    if speaks:
        marker.unlink(missing_ok=True)
    for kind, given in steps.items():
        last = checkpoint_path(given["save"], jobs[kind].batch_schedule.last_iteration)
        is_done = _is_done(jobs[kind])
        if speaks:
            print(f"\n===== {kind.command}{': done already' * is_done} =====", flush=True)
        if is_done:
            continue
        made = _ppo_models(str(sft["save"]), str(reward["save"])) if kind is PpoConfig else {}
        with in_step(kind):
            request = read_step(kind, given | made, environ)
            # --exit-duration-in-mins is that of the whole command.
            place = replace(request.launch, started=jobs[SftConfig].launch.started)
            run_step(replace(request, launch=place))
        if (was_interrupted := exists(Path(given["save"], INTERRUPTED))) and speaks:
            marker.touch()
        if was_interrupted or not exists(last):
            return


def _is_done(job: TrainingJob) -> bool:
    return job.resume.counters.iteration == job.batch_schedule.last_iteration


def _ppo_models(actor: str | None, reward: str | None) -> Given:
    return {"pretrained_checkpoint": actor, "reward_checkpoint": reward}


def _preflight(
    kind: type[PostTrainConfig], given: Given, environ: Mapping[str, str]
) -> TrainingJob:
    """All the checks of a step's start: flags, layout, memory, checkpoints and every record."""
    with in_step(kind):
        request = read_step(kind, given, environ)
        request.config.logging.require_libraries()
        job = prepare(request, recipe=preflight(kind.command))
        if not job.batch_schedule.last_iteration or job.config.run.eval_only:
            raise UserError("it would train nothing. Raise --train-iters, and drop --eval-only.")
        job.open_data()
        return job


@contextlib.contextmanager
def in_step(kind: type[PostTrainConfig]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in the step {kind.command}: {error}") from None
