"""Calibrates Sol-Attn for DINOv2 on some photographs, and tests it on others.

    pip install transformers scikit-image
    python examples/calibrate.py [ERROR...]

For each budget it prints the error and the work on the other photographs, beside the work of the one tau that
has the same error there.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn
from transformers import AutoModel

import kitchen_models as km
from kitchen_models._diffusers.calibration import measure
from kitchen_models._diffusers.tradeoff import Tradeoff, point_of

# ImageNet's, with which the model was trained.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SEEN, UNSEEN = (data.astronaut, data.coffee), (data.chelsea, data.rocket)


def features(model: nn.Module, loaders: tuple[Callable[[], Any], ...], side: int) -> Tensor:
    results, like = [], next(model.parameters())
    for load in loaders:
        pixels = torch.from_numpy(
            np.array(Image.fromarray(load()).resize((side, side), Image.Resampling.BICUBIC))
        )
        pixels = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None]
        results.append(model(pixel_values=pixels.to(like)).last_hidden_state.flatten())
    return torch.cat(results).double()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("errors", nargs="*", type=float, default=[0.1])
    parser.add_argument("--side", type=int, default=896, help="in pixels; the default gives 4097 tokens")
    arguments = parser.parse_args()
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    model = model.to("cuda", torch.float16) if torch.cuda.is_available() else model
    seen, unseen = (partial(features, loaders=loaders, side=arguments.side) for loaders in (SEEN, UNSEEN))
    # The class token gathers the whole picture, so it attends, and is attended, exactly.
    settings = km.Attention(tau=0.0, exact_tokens=slice(1), sparse_from=0)

    # Every choice for every layer, measured on the other photographs, to judge the calibration by.
    truth, expected = Tradeoff(measure(model, partial(unseen, model), settings, True), 1), unseen(model)
    works, errors = zip(*sorted(truth.uniform().values(), key=lambda point: point.error), strict=True)
    print("budget   error  work  one tau's work  cosine of the features")
    for budget in arguments.errors:
        attention = km.calibrate(model, partial(seen, model), budget, attention=settings)
        work, error = point_of(
            next(option for option in options if option.value == attention.layers[name][0])
            for (name, _), options in truth.table.items()
        )
        km.optimize(calibrated := copy.deepcopy(model), linears=None, unet=False, attention=attention)
        cosine = torch.cosine_similarity(unseen(calibrated), expected, 0)
        print(
            f"{budget:6.1%}{error:8.1%}{work:6.0%}{np.interp(error, errors, works):16.0%}{cosine:24.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
