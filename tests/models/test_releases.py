"""`optimize` on whichever diffusers is installed. CI runs this on the oldest and the newest that we claim."""

import pkgutil

import pytest

import kitchen_models as km
from kitchen_models._diffusers import planning
from kitchen_models._diffusers.families import FAMILIES
from measures import nrmse
from models.denoisers import DENOISERS
from models.tiny import denoise, diffusers

HOMES = [module.name for module in pkgutil.walk_packages(diffusers.models.__path__, "diffusers.models.")]
# There Qwen-Image's block ignores the mask that it is given, so its fusion must be declined.
QWEN_DIFFERS = diffusers.__version__.startswith("0.37.")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_its_twins(family):
    if not any(home.endswith(FAMILIES[family]) for home in HOMES):
        pytest.skip(f"diffusers {diffusers.__version__} has no such model")
    if family == "qwen_image" and QWEN_DIFFERS:
        with pytest.raises(ValueError, match="gives another result"):
            planning._checked(family)
    else:
        assert planning._checked(family)


@pytest.mark.parametrize("name", DENOISERS)
def test_every_denoiser_is_fused_and_stays_close(name):
    if name == "h3" and not hasattr(diffusers, "MiniMaxH3Transformer3DModel"):
        pytest.skip(f"diffusers {diffusers.__version__} has no such model")
    model, inputs = DENOISERS[name]()
    expected = denoise(model, inputs)
    report, declined = km.optimize(model), name == "qwen-image" and QWEN_DIFFERS
    assert ("fused block" in report.changed.values()) != declined
    assert ("(qwen_image family)" in report.kept) == declined
    assert 0 < nrmse(denoise(model, inputs), expected) < 0.015
