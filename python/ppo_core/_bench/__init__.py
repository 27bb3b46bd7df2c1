"""`ppo-core bench`: checks and times every kernel on the GPU."""
