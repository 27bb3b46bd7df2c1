"""Abuse that needs its own process. The tests run some of it, and `scripts/stress.py` all at full size."""
