"""Valgrind on a small workload that reaches the `unsafe` code of the CPU and of the bindings."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import ppo_core
import samples
from functions import FUNCTIONS, outputs
from ppo_core import _native

# Each is an allocation of its own that ends with its last element, so that reading on is an error.
FORMS = [
    np.array,
    np.asfortranarray,
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: x.astype(np.float16) if x.dtype.kind == "f" else x.astype(np.int64),
]
# NumPy keeps blocks of under 1 KiB for itself, out of Valgrind's sight, so the second shape is larger.
SHAPES = [(3, 1), (37, 35)]


def workload():
    """Returns the number of calls."""
    rng, calls = np.random.default_rng(0), []
    for function in FUNCTIONS.values():
        for shape in SHAPES:
            wide = function.sample(rng, shape)
            narrow = wide | samples.each_array(np.float32, samples.floats(wide))
            calls += [(function.run, one) for one in (wide, *(samples.each_array(f, narrow) for f in FORMS))]
    for shape in (samples.THREADED + 5,), (1025, 257):  # the pool, and outputs that threads share
        calls += [(ppo_core.gae, dict.fromkeys(["rewards", "values"], np.ones(shape, np.float32)))]
    ppo_core.set_num_threads(3)
    for level in _native._simd_levels():
        _native._set_simd(level)
        for run, call in calls:
            for result in outputs(run(**call)).values():
                # It reads and branches on every element, so that one left unwritten is the extension's error.
                ppo_core.summarize(result, nan="skip")
        agent, x = ppo_core.Agent(7, 3, net_arch=(33, 17), batch_size=19, seed=0), rng.normal(size=(41, 7))
        action, logp, value = agent.act(x)
        agent.add_experience(x, action, value, logp=logp, terminated=np.ones(41, bool))
        assert agent.update().samples == 41
    return (len(calls) + 2) * len(_native._simd_levels())


def main():
    assert shutil.which("valgrind"), "valgrind is not installed"
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "errors.xml")
        options = ["--xml=yes", f"--xml-file={log}", "--fair-sched=yes", "--error-limit=no"]
        options += ["--partial-loads-ok=no", "--show-leak-kinds=none", "--errors-for-leak-kinds=none"]
        done = subprocess.run(
            ["valgrind", *options, sys.executable, "-m", __name__],
            env=os.environ | {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        errors = ElementTree.parse(log).findall("error")

    def is_ours(error):
        """The extension made the access, itself or through a function such as `memcpy`."""
        objects = [frame.findtext("obj", "") for frame in error.find("stack")]
        return any("ppo_core" in name and "_native" in name for name in objects[:4])

    ours = [ElementTree.tostring(error, "unicode", "text") for error in errors if is_ours(error)]
    assert not ours, f"{len(ours)} errors; the first:\n{' '.join(ours[0].split())}"
    return f"{done.stdout.strip()}: no error in the extension ({len(errors)} in Python, NumPy and the loader)"


if __name__ == "__main__":
    with np.errstate(over="ignore"):
        print(f"{workload():,} calls on {', '.join(_native._simd_levels())}")
