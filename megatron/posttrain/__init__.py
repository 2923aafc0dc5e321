"""SFT, reward models, DPO, PPO and GRPO: each a dataset, a head and a loss for the one trainer."""
