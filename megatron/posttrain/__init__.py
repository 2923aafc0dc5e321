"""SFT, reward models, DPO and PPO. Each is a dataset, a head and a loss for the one trainer."""
