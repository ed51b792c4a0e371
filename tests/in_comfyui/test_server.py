"""ComfyUI's server lists the example workflows, and runs each with a small picture and two steps."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "comfyui" / "example_workflows").glob("*.json"))
SMALL = {"width": 32, "height": 32, "length": 5, "steps": 2, "sparse_from": 0}


@pytest.fixture(scope="module")
def server(harness, pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(__file__).with_name("serve.py"),
        pytestconfig.getoption("--comfyui"),
        folder,
        str(port),
        "gfx1201",
    ]
    log = folder / "log"

    def ask(path, body=None):
        request = Request(f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode())
        return json.load(build_opener(ProxyHandler({})).open(request))

    def wait(condition):
        while not (result := condition()):
            assert process.poll() is None, log.read_text()
            time.sleep(0.5)
        return result

    with (
        log.open("w") as file,
        subprocess.Popen([sys.executable, *command], stdout=file, stderr=file) as process,
    ):
        try:
            wait(lambda: "To see the GUI" in log.read_text())
            yield ask, wait, log
        finally:
            process.kill()


def prompt_of(workflow, classes):
    """As the browser makes it: a node's values go to those of its inputs that have no link, in order."""
    sources, prompt = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}, {}
    for node in workflow["nodes"]:
        inputs = {wired["name"]: sources[wired["link"]] for wired in node["inputs"]}
        order = classes[node["type"]]["input_order"]
        names = [name for name in order["required"] + order.get("optional", []) if name not in inputs]
        values = [value for value in node["widgets_values"] if value != "randomize"]
        inputs |= {name: SMALL.get(name, value) for name, value in zip(names, values, strict=True)}
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_the_log_says_on_what(server, example):
    ask, wait, log = server
    assert example.stem in ask("workflow_templates")["kitchen"]
    workflow, logged = ask(f"api/workflow_templates/kitchen/{quote(example.name)}"), len(log.read_text())
    name = ask("prompt", {"prompt": prompt_of(workflow, ask("object_info"))})["prompt_id"]
    done = wait(lambda: ask(f"history/{name}"))[name]
    assert done["status"]["status_str"] == "success", log.read_text()[logged:]
    assert [len(output["images"]) for output in done["outputs"].values()] == [1]
    (line,) = re.findall(r"Kitchen ran .*", log.read_text()[logged:])
    print(f"\n{line}")
    shares = [int(share) for share in re.findall(r"(\d+)% of", line)]
    assert len(shares) == 3
    assert min(shares) > 50
    assert "Left out" not in log.read_text()


def test_doctor_tries_each_hook(harness, pytestconfig):
    command = [
        sys.executable,
        "-m",
        "kitchen_core",
        "doctor",
        "--json",
        "--comfyui",
        pytestconfig.getoption("--comfyui"),
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["comfy_kitchen"]["pinned"]
    assert set(report["hooks"].values()) == {None}
