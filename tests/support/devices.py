"""What the tests run on.

TEST_GPU is unset for a CPU, or else `cuda` or `simulated`. TEST_MODEL=hybrid puts gated delta layers
in the contract suite's shared models, which are otherwise Llamas.
"""

import os

GPU = os.environ.get("TEST_GPU", "")
assert GPU in ("", "cuda", "simulated"), f"TEST_GPU cannot be {GPU!r}"
TINY = os.environ.get("TEST_MODEL", "llama")
assert TINY in ("llama", "hybrid"), f"TEST_MODEL cannot be {TINY!r}"
REAL_GPU = GPU == "cuda"
DEVICE = "cuda:0" if REAL_GPU else "cpu"
# The references are in float32, and a card would be given bfloat16.
FLAGS = ["--device", DEVICE, "--dtype", "float32"] if REAL_GPU else []
PATHS = {
    "generate": ["--backend", "generate", *FLAGS],
    "torch": ["--runner", "torch", *FLAGS],
    **({} if GPU else {"native": ["--runner", "native"]}),
}
