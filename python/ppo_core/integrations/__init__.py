"""ppo_core inside other libraries. Each module needs its library, and is imported by its own name."""
