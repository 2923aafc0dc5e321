"""`megatron doctor`. Each part is a module with an `examine(setup)`, which returns plain facts."""
