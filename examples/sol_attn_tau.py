"""What Sol-Attn's tau buys, on the Q, K and V of DINOv2 looking at a photograph.

    pip install transformers scikit-image matplotlib
    python examples/sol_attn_tau.py [--plot FILE.svg]

For each tau it prints the error to dense fp32 attention, the share of blocks attended exactly and the time,
with and without token_aug, and beside comfy-kitchen if that is installed. Errors and shares are means over
the layers, and the time is that of one layer. A second table finds the length below which dense is quicker.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from dinov2 import CLASS_BLOCK, PATCH, load_picture
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel

import kitchen_core as ck

Layer = tuple[Tensor, Tensor, Tensor]


class Point(NamedTuple):
    error: float
    ms: float


def dense(
    q: Tensor, k: Tensor, v: Tensor, function: Callable[..., Tensor] = scaled_dot_product_attention
) -> Tensor:
    return function(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def capture(model: Any, side: int) -> list[Layer]:
    """Every layer's q, k and v, as (B, T, H, D)."""
    layers = []

    def attention(
        _module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **_: Any
    ) -> tuple[Tensor, None]:
        layers.append((q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)))
        return dense(*layers[-1]), None

    AttentionInterface.register("capture", attention)
    model.set_attn_implementation("capture")
    model(pixel_values=load_picture(None, side).to(model.device, model.dtype))
    return layers


def milliseconds(attend: Callable[..., Tensor], layers: Sequence[Layer]) -> float:
    """Of wall-clock time for one layer, the host's share included."""
    times = []
    for _ in range(5 if layers[0][0].is_cuda else 1):
        began = time.perf_counter()
        for layer in layers:
            out = attend(*layer)
        out[0, 0, 0, 0].item()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3 / len(layers)


def measure(attend: Callable[..., Tensor], layers: Sequence[Layer], exact: Sequence[Tensor]) -> Point:
    errors = [
        ((attend(*layer) - want).norm() / want.norm()).item()
        for layer, want in zip(layers, exact, strict=True)
    ]
    return Point(statistics.mean(errors), milliseconds(attend, layers))


def exact_share(q: Tensor, k: Tensor, tau: float) -> float:
    """Threshold routing, as docs/ops/attention.md defines it."""
    c, kb = (torch.stack([rows.float().mean(0) for rows in x[0].split(64)], 1) for x in (q, k))
    c, kb = c * q.shape[3] ** -0.5 / 0.693147, kb - kb.mean(1, keepdim=True)
    routed = c @ kb.mT > tau * (c.square() @ kb.square().mean(1, keepdim=True).mT + 1e-6).sqrt()
    i = torch.arange(c.shape[1], device=q.device)[:, None]
    return (routed | ((i - i.T).abs() <= 1) | (i * i.T == 0)).float().mean().item()


def plot(
    path: Path,
    title: str,
    taus: Sequence[float],
    shares: Sequence[float],
    curves: dict[str, list[Point]],
    lines: dict[str, Point],
) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (error, share, speed) = pyplot.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for name, points in curves.items():
        style = {
            "color": "C0" if name.startswith("Kitchen") else "C1",
            "linestyle": "--" if "aug" in name else "-",
        }
        error.plot(taus, [point.error for point in points], label=name, **style)
        speed.plot(taus, [point.ms for point in points], **style)
    for (name, point), dashes in zip(lines.items(), [":", "-."], strict=False):
        error.axhline(point.error, color="grey", linestyle=dashes, label=name)
        speed.axhline(point.ms, color="grey", linestyle=dashes)
    share.plot(taus, shares, color="black")
    for axes, label in [
        (error, "Error to dense attention"),
        (share, "Share of exact blocks"),
        (speed, "ms a layer"),
    ]:
        axes.set(title=label, xlabel="tau", ylim=(0, None))
    figure.suptitle(title)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hub, or a folder")
    parser.add_argument(
        "--patches", type=int, default=128, help="along a side; the default gives 16385 tokens"
    )
    parser.add_argument("--tau", type=float, nargs="+", default=[-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0])
    parser.add_argument("--plot", type=Path, help="draw the first table into this file")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    model = AutoModel.from_pretrained(arguments.model).to(
        "cuda" if on_gpu else "cpu", torch.float16 if on_gpu else torch.float32
    )
    libraries: dict[str, Any] = {"Kitchen": ck}
    if on_gpu and find_spec("comfy_kitchen"):
        import comfy_kitchen

        libraries["comfy-kitchen"] = comfy_kitchen
    contenders = {
        name + (", token_aug=256" if tokens else ""): partial(
            library.sol_attn, token_aug=tokens, sink_blocks=list(CLASS_BLOCK), sink_q=list(CLASS_BLOCK)
        )
        for name, library in libraries.items()
        for tokens in (0, 256)
    }
    baselines = {
        "PyTorch, dense": dense,
        "Kitchen int8_attention": partial(dense, function=ck.int8_attention),
    }

    layers = capture(model, PATCH * arguments.patches)
    exact = [dense(*(x.float() for x in layer)) for layer in layers]
    _, tokens, heads, channels = layers[0][0].shape
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    title = f"DINOv2, {tokens} tokens, {heads} heads of {channels}, {hardware}"
    print(title, ck.explain(ck.sol_attn, *layers[0]), sep="\n")
    lines = {name: measure(attend, layers, exact) for name, attend in baselines.items()}
    for name, library in list(libraries.items())[1:]:
        lines[f"{name} int8_attention"] = measure(
            partial(dense, function=library.int8_attention), layers, exact
        )
    for name, point in lines.items():
        print(f"{name}: error {point.error:.4f}, {point.ms:.3f} ms")
    shares = [statistics.mean(exact_share(q, k, tau) for q, k, _ in layers) for tau in arguments.tau]
    curves = {
        name: [measure(partial(attend, tau=tau), layers, exact) for tau in arguments.tau]
        for name, attend in contenders.items()
    }
    print("\n| tau | Exact blocks |", " | ".join(curves), "|")
    for tau, share, *points in zip(arguments.tau, shares, *curves.values(), strict=True):
        print(f"| {tau:g} | {share:.0%} |", " | ".join(f"{p.error:.3f}, {p.ms:.2f} ms" for p in points), "|")
    if arguments.plot:
        plot(arguments.plot, title, arguments.tau, shares, curves, lines)

    timed = baselines | {name: attend for name, attend in contenders.items() if name.startswith("Kitchen")}
    print("\nms a layer, at tau 1:\n| Tokens |", " | ".join(timed), "|")
    for eighths in range(2, 9):
        layers = capture(model, PATCH * (arguments.patches * eighths // 8))
        print(
            f"| {layers[0][0].shape[1]} |",
            " | ".join(f"{milliseconds(f, layers):.3f}" for f in timed.values()),
            "|",
        )


if __name__ == "__main__":
    main()
