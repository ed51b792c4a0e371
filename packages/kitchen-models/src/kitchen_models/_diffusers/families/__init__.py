"""Fusions for diffusers' classes, a file for each family. Importing this imports diffusers.

A fused step reaches a weight only by calling the module that owns it, which is when offloading brings it in.
"""

from kitchen_models._diffusers.families import feed_forward, h3, hunyuan, ltx, unet_2d, wan, wan_vae
from kitchen_models._diffusers.override import Fusion

_FAMILIES = (feed_forward, h3, hunyuan, ltx, unet_2d, wan, wan_vae)

# By the exact class: a subclass, or another family's class of the same name, may compute something else.
FUSIONS: dict[type, Fusion] = {kind: fuse for family in _FAMILIES for kind, fuse in family.FUSIONS.items()}
