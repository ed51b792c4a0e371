"""What differs between Linux and Windows, tried as a user would. `dev.py wine` runs it on Windows' wheels."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

import kitchen_core as ck
from measures import nrmse

RUN = Path(__file__).parents[1] / "simulator" / "run.py"


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_path_with_spaces_and_foreign_letters(tmp_path):
    folder = tmp_path / "Мои модели 模型"
    folder.mkdir()
    source, converted = folder / "café noir.safetensors", folder / "žluté int8.safetensors"
    weight = torch.randn(256, 256).bfloat16()
    source.write_bytes(save({"blocks.0.ffn.weight": weight}))
    # A western Windows gives redirected output this code page.
    command = ["-m", "kitchen_core", "convert", source, converted, "--to", "int8-convrot"]
    assert "int8.safetensors" in python(*command, PYTHONIOENCODING="cp1252")
    stored = load(converted.read_bytes())
    codes, scale = stored["blocks.0.ffn.weight"], stored["blocks.0.ffn.weight_scale"]
    assert codes.dtype == torch.int8
    assert nrmse(ck.dequantize_int8_convrot_weight(codes, scale, 256), weight) < 0.01
    assert sorted(folder.iterdir()) == sorted([source, converted])


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The archive, unpacked as the docs say, over what an older release has left."""
    if not os.environ.get("KITCHEN_TEST_DIST"):
        pytest.skip("KITCHEN_TEST_DIST is unset: `python dev.py install` sets it")
    folder = tmp_path_factory.mktemp("Comfy UI é") / "custom_nodes" / "kitchen"
    (folder / "0.1.9" / "kitchen_core").mkdir(parents=True)
    (folder / "0.1.9" / "kitchen_core" / "__init__.py").write_text("raise SystemExit('the old release')")
    python("-m", "zipfile", "-e", Path(os.environ["KITCHEN_TEST_DIST"], "kitchen-comfyui.zip"), folder)
    return folder


_AS_COMFYUI = """
import importlib.util, json, os, sys, torch, comfy_kitchen

# An editable install finds its packages ahead of the search path.
sys.meta_path[:] = [finder for finder in sys.meta_path if "kitchen" not in type(finder).__module__]
node, tests = sys.argv[1:]
os.environ["KITCHEN_COMFYUI"] = "0"
spec = importlib.util.spec_from_file_location("node", os.path.join(node, "__init__.py"))
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
del os.environ["KITCHEN_COMFYUI"]

sys.path.append(tests)
import simulator
from kitchen_core._machine import discovery

with simulator.simulate("gfx1201") as machine:
    sys.modules["kitchen_models.comfyui"].install()
    x, weight = torch.randn(2, 32, 256).bfloat16()
    out = comfy_kitchen.int8_linear(x, *comfy_kitchen.quantize_int8_rowwise(weight))
    exact = x.float() @ weight.float().T
    # Each wheel's launchers must word their own errors, whichever of them loaded first.
    errors = []
    for plugin in discovery.plugins.values():
        gpu = plugin.gpu(machine.devices()[0])
        try:
            gpu.launchers.Context("absent", False, 0, plugin.index["families"]["gfx12"], 1, bytes)
        except RuntimeError as error:
            errors.append(str(error))
print(json.dumps({
    "nodes": list(module.NODE_CLASS_MAPPINGS),
    "files": [each.__file__ for name, each in list(sys.modules.items()) if name.startswith("kitchen_")],
    "kernels": [launch.kernel for launch in machine.launches],
    "error": float((out - exact).norm() / exact.norm()),
    "errors": errors,
}))
"""


def test_the_unpacked_node_runs_its_own_kernels(node):
    seen = json.loads(python("-I", "-c", _AS_COMFYUI, node, RUN.parents[1], PATH=""))
    assert seen["nodes"] == ["KitchenAttention", "KitchenCheckpointLoader", "KitchenDiffusionModelLoader"]
    assert all(Path(file).is_relative_to(node) for file in seen["files"])
    assert sum(file.endswith(sysconfig.get_config_var("EXT_SUFFIX")) for file in seen["files"]) == 4
    assert any(kernel.startswith("gemm_i8") for kernel in seen["kernels"])
    assert seen["error"] < 0.02
    assert seen["errors"] == ["absent is not loaded in this process"] * 4


def test_the_nodes_folder_is_the_kitchen_command(node, tmp_path):
    (index,) = node.glob("*/kitchen_vae/code/index.json")
    index.rename(tmp_path / "index.json")
    try:
        # -S leaves out an editable install's finders, and -I is how ComfyUI's portable Python runs.
        start = f"import runpy, sys; sys.path += {sys.path!r}; "
        start += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        wheels = json.loads(python("-I", "-S", "-c", start, node, "doctor", "--json"))["wheels"]
    finally:
        (tmp_path / "index.json").rename(index)
    assert "gfx1201" in wheels["kitchen-attn"]["targets"]
    assert "is damaged" in wheels["kitchen-vae"]["reason"]
    assert wheels["kitchen-vae"]["fix"].startswith("unpack kitchen-comfyui.zip again")


def test_the_node_asks_for_what_its_packages_need_and_no_torch(node):
    needs = {
        line.removeprefix("Requires-Dist: ")
        for path in node.glob("*/*.dist-info/METADATA")
        for line in path.read_text(encoding="utf-8").splitlines()
        if line.startswith("Requires-Dist: ") and "kitchen-" not in line and "extra ==" not in line
    }
    assert not any("torch" in name for name in needs)
    assert (node / "requirements.txt").read_text().split() == sorted(needs)
    assert f"dependencies = {json.dumps(sorted(needs))}" in (node / "pyproject.toml").read_text()
    assert f'version = "{ck.__version__}"' in (node / "pyproject.toml").read_text()
