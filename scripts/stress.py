"""The checks of reliability that are too long or too large for `make test`. See docs/reliability.md."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
CHECKS = {
    "large": "large.main()",
    "leaks": "leaks.main()",
    "races": "races.main()",
    "settings": "fuzz.main('settings')",
    "checkpoints": "fuzz.main('checkpoints')",
    "valgrind": "memcheck.main()",
}


def passes(name: str) -> bool:
    """Runs a check in a process of its own, and prints its figures."""
    call, start = CHECKS[name], time.monotonic()
    script = f"from stress import {call.partition('.')[0]}; print({call})"
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    outcome = f"FAILED with status {done.returncode}" if done.returncode else done.stdout.strip()
    print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)} (default: all)")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - CHECKS.keys():
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    return min(1, sum(not passes(name) for name in names))


if __name__ == "__main__":
    sys.exit(main())
