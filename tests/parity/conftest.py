"""These tests run in the peers' environment. They import each peer outright, so a missing one fails."""

import os

# The models are made on the spot, but for the one that test_post_train.py downloads in a process of its own.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
