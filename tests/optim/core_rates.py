"""Prints, under megatron-core, both rates of each schedule after every 20 samples."""

import json
import sys
from types import SimpleNamespace


def rates(flags):
    from megatron.core.optimizer import OptimizerConfig, get_standard_config_overrides
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = OptimizerConfig(**{k: flags[k] for k in ("decoupled_lr", "decoupled_min_lr")})
    overrides = get_standard_config_overrides(config).values()
    groups = [{}, next(dict(each) for each in overrides if "max_lr" in each)]
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=groups),
        init_lr=flags["lr_warmup_init"],
        max_lr=flags["lr"],
        min_lr=flags["min_lr"],
        lr_warmup_steps=flags["lr_warmup_samples"],
        lr_decay_steps=flags["lr_decay_samples"],
        lr_decay_style=flags["lr_decay_style"],
        wsd_decay_steps=flags["lr_wsd_decay_samples"],
        lr_wsd_decay_style=flags["lr_wsd_decay_style"],
        start_wd=0,
        end_wd=0,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
    for _ in range(50):
        yield [group["lr"] for group in groups]
        scheduler.step(20)


if __name__ == "__main__":
    print(json.dumps([list(rates(flags)) for flags in json.loads(sys.argv[1])]))
