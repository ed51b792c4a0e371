"""Fusions for diffusers' classes, a file for each family. Importing one imports diffusers.

Each has `FUSIONS`, by the exact class: a subclass, or another family's class of the same name, may compute
something else. Its `twins()` are the tiny models on which they are checked. A fused step reaches a weight
only by calling the module that owns it, which is when offloading brings it in.
"""

# By file: the ends of the names of diffusers' modules whose classes call for it.
FAMILIES = {
    "basic_block": (".attention",),
    "flux": (".transformer_flux",),
    "flux2": (".transformer_flux2",),
    "h3": (".transformer_minimax_h3",),
    "h3_vae": ("_kl_minimax_h3",),
    "hunyuan_vae": (
        "_kl_hunyuan_video",
        "_kl_hunyuanvideo15",
        "_kl_hunyuanimage",
        "_kl_hunyuanimage_refiner",
    ),
    "ltx": (".transformer_ltx",),
    "ltx_decoder": (".ltx2_diffusion_decoder",),
    "ltx_vae": ("_kl_ltx", "_kl_ltx2"),
    "qwen_image": (".transformer_qwenimage",),
    "unet_2d": (".resnet", ".upsampling", ".downsampling"),
    "wan": (".transformer_wan",),
    "wan_vae": ("_kl_wan", "_kl_qwenimage"),
    "z_image": (".transformer_z_image",),
}
