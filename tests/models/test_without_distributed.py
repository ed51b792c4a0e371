"""Many of AMD's Windows builds of torch have no torch.distributed."""

import subprocess
import sys

# torch tells by these functions of its native module, and without the first it makes none of the classes.
_PROGRAM = """
import importlib, pkgutil, sys
from importlib.machinery import ExtensionFileLoader

def exec_module(loader, module, original=ExtensionFileLoader.exec_module):
    original(loader, module)
    if module.__name__ == "torch._C":
        for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
            vars(module).pop(name, None)

ExtensionFileLoader.exec_module = exec_module
import torch
assert not torch.distributed.is_available() and not hasattr(torch.distributed, "init_process_group")

import kitchen_core as ck
import kitchen_models as km

for package in (ck, km):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

model = torch.nn.Sequential(torch.nn.Linear(256, 256)).bfloat16()
x = torch.randn(1, 8, 4, 256).bfloat16()
with torch.no_grad():
    expected = model(x)
    assert km.quantize(model)
    assert 0 < (model(x) - expected).norm() < 0.03 * expected.norm()
assert ck.int8_attention(x, x, x).shape == x.shape
for function in (km.ulysses_attention, km.ring_attention):
    try:
        function(x, x, x)
    except RuntimeError as error:
        print(error)
"""


def test_all_else_runs_and_the_two_functions_say_why_not():
    done = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.partition(",")[0] for line in done.stdout.splitlines()] == [
        "ulysses_attention needs torch.distributed",
        "ring_attention needs torch.distributed",
    ]
