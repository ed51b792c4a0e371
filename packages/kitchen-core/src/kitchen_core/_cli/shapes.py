"""The linears and the attention of well-known models, at a usual size of picture or clip."""

from typing import NamedTuple


class Model(NamedTuple):
    tokens: int
    # (K, N) of the linears that take every token, with Q, K and V both apart and fused.
    linears: tuple[tuple[int, int], ...]
    heads: int
    head_dim: int = 128


_FLUX = ((3072, 3072), (3072, 9216), (3072, 12288), (12288, 3072))

MODELS = {
    # 1024 x 1024 pixels.
    "flux": Model(4608, (*_FLUX, (3072, 21504), (15360, 3072)), 24),
    "flux2": Model(
        4608, ((6144, 6144), (6144, 18432), (6144, 36864), (18432, 6144), (6144, 55296), (24576, 6144)), 48
    ),
    "sdxl": Model(2048, ((1280, 1280), (1280, 10240), (5120, 1280)), 20, 64),
    # 1328 x 1328 pixels.
    "qwen-image": Model(6889, ((3072, 3072), (3072, 12288), (12288, 3072)), 24),
    # 81 frames of 832 x 480.
    "wan-1.3b": Model(32760, ((1536, 1536), (1536, 8960), (8960, 1536)), 12),
    "wan-14b": Model(32760, ((5120, 5120), (5120, 13824), (13824, 5120)), 40),
    # 121 frames of 1280 x 704, and of 768 x 512.
    "wan-5b": Model(27280, ((3072, 3072), (3072, 14336), (14336, 3072)), 24),
    "ltx": Model(6144, ((2048, 2048), (2048, 8192), (8192, 2048)), 32, 64),
    "ltx2": Model(6144, ((4096, 4096), (4096, 16384), (16384, 4096)), 32),
    # 124 frames of 832 x 480.
    "h3": Model(15360, ((5376, 21504), (7168, 5376), (5376, 28672), (14336, 5376)), 56),
}
