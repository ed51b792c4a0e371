"""Turns a fuzzer's bytes into a checkpoint: raw, or built from choices so that most get past the parser."""

import json
import math
import random
import struct

PREFIXES = ["", "model.diffusion_model.", "_orig_mod.", "text_encoder_2.", "a.", ".", "a." * 500, "a." * 9000]
LAYERS = [
    "blocks.0.fc",
    "blocks.1.fc",
    "fc",
    "head",
    "blocks.0.fc.weight",
    "",
    "\x1b[2J\n",
    "é\u202e",
    "0" * 900,
]
PARTS = [
    "weight", "bias", "weight_scale", "comfy_quant", "scale_weight", "input_scale", "scale_input",
    "scaled_fp8", "scale", "zero_point", "weight_scale_2", "qweight", "scales", "_data", "_scale",
    "output_scale", "lora.weight", "in_proj_weight", "in_proj_weight_scale", "comfy_attention.config",
    "__marker__", "", "weight_s_rel", "weight_codebook", "weight_correction", "pre_quant_scale", "proj_up",
]  # fmt: skip
ITEM_BYTES = {
    "F32": 4, "I8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "U8": 1, "F8_E5M2": 1, "F64": 8, "I32": 4,
    "I64": 8, "BOOL": 1, "F8_E4M3FNUZ": 1, "F8_E5M2FNUZ": 1, "F8_E8M0": 1, "C64": 8, "U16": 2, "U64": 8,
    "F4": 1, "X": 1,
}  # fmt: skip
SHAPES = [
    (16, 16), (), (16,), (16, 1), (1,), (2,), (0,), (1, 1), (1, 16), (16, 0), (0, 16), (4, 64), (16, 10),
    (2, 2, 4), (0, 2**31), (2**31, 0), (2**20, 0, 2**11), (0, 2**63 + 5), (2**40, 0), (1,) * 32, (1,) * 70,
]  # fmt: skip
NUMBERS = [0.5, 1.0, 0.0, -1.0, math.nan, math.inf, -math.inf, 1e5, 3e38, 1e-40, 1e35]
WORDS = [
    "format", "convrot", "convrot_groupsize", "full_precision_matrix_mult", "params", "quarot",
    "quarot_groupsize", "group_size", "linear_dtype", "layers", "format_version", "weight_map",
    "int8_tensorwise", "float8_e4m3fn", "float8_e5m2_rowwise", "nvfp4", "bf16", "", "\ud800", "mxfp8",
    "asym_w4a8_int8", "w3a8_int8", "convrot_w4a4", "awq_w4a16", "svdquant_w4a4", "gguf", "ggml_type", "shape",
    "act_unsigned", "int8",
]  # fmt: skip
ATOMS = [True, False, None, 16, 4, 64, 256, 0, 1, -4, 16.0, 2**70, math.nan, *WORDS]
SHARD_NAMES = [
    "m-{:05}-of-{:05}.safetensors", "m.{}_of_{}.fp16.SFT", "m.part{}.safetensors", "m-{:05}.safetensors",
    "{}.safetensors", "m-{}-of-999999.safetensors",
]  # fmt: skip
STRANGE_NAMES = ["absent.safetensors", "../m", "/", "", ".", "a\0b", "n" * 300, "m.safetensors.index.json"]
INT8, FP8 = {"format": "int8_tensorwise"}, {"format": "float8_e4m3fn"}
KINDS = [
    ("F32", None), ("I8", INT8 | {"convrot": True, "convrot_groupsize": 16}), ("F8_E4M3", FP8), ("I8", INT8),
    ("BF16", None), ("F8_E4M3", None), ("F8_E5M2", {}),
]  # fmt: skip
# A descriptor, and the tensors of a layer of 16 x 64.
LOW_BIT = [
    (
        {"format": "asym_w4a8_int8", "convrot_groupsize": 64},
        {"weight": ("I8", (16, 32)), "weight_s_rel": ("F8_E4M3", (16, 4)), "weight_s_channel": ("F32", (16,)),
         "weight_codebook": ("F32", (16,))},
    ),
    (
        {"format": "w6a8_int8", "convrot_groupsize": 16, "group_size": 32},
        {"weight": ("I8", (16, 48)), "weight_s_rel": ("F32", (16, 2)), "weight_s_channel": ("F32", (16,))},
    ),
    (
        {"format": "convrot_w4a4", "convrot_groupsize": 64},
        {"weight": ("I8", (16, 32)), "weight_scale": ("F32", (16,))},
    ),
    (
        {"format": "nvfp4"},
        {"weight": ("U8", (16, 32)), "weight_scale": ("F8_E4M3", (128, 4)), "weight_scale_2": ("F32", ())},
    ),
    ({"format": "mxfp8"}, {"weight": ("F8_E4M3", (16, 64)), "weight_scale": ("U8", (128, 4))}),
    (
        {"format": "awq_w4a16"},
        {"weight": ("I8", (16, 32)), "weight_scale": ("BF16", (1, 16)), "weight_zeros": ("BF16", (1, 16))},
    ),
    (
        {"format": "svdquant_w4a4", "act_unsigned": True},
        {"weight": ("I8", (16, 32)), "weight_scale": ("BF16", (1, 16)), "proj_down": ("BF16", (64, 2)),
         "proj_up": ("BF16", (16, 2)), "smooth_factor": ("BF16", (64,))},
    ),
    ({"format": "gguf", "ggml_type": 2, "shape": [16, 64]}, {"weight": ("U8", (16, 36))}),
]  # fmt: skip
# A type, the bytes of 256 of its values, and a shape.
GGUF_KINDS = [
    (8, 272, (16, 64)),
    (12, 144, (4, 256)),
    (1, 512, (16, 64)),
    (14, 210, (256,)),
    (16, 66, (1, 256)),
]
COUNTS = [0, 1, 7, 2**31, 2**63, 2**64 - 1]


class Choices:
    """Once the bytes run out, each choice is the first, which is the ordinary one."""

    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, count):
        self.at += count
        return self.data[self.at - count : self.at]

    def below(self, count):
        return int.from_bytes(self.take(1), "little") % count

    def pick(self, options):
        return options[self.below(len(options))]

    def rarely(self):
        return self.below(8) == 7

    def text(self, options):
        return self.take(self.below(12)).decode("latin-1") if self.below(32) == 31 else self.pick(options)

    def json(self, depth=0):
        kind = self.below(8) if depth < 3 else 0
        if kind == 7:
            return [self.json(depth + 1) for _ in range(self.below(3))]
        if kind == 6:
            return {self.text(WORDS): self.json(depth + 1) for _ in range(self.below(4))}
        return self.pick(ATOMS)

    def encoded(self, value):
        text = json.dumps(value).encode()
        if not self.rarely():
            return text
        nested = b'{"format":' + b"[" * 900 + b"]" * 900 + b"}"
        edits = [
            b"",
            bytes(8),
            b"\xef\xbb\xbf" + text + b"\r\n\0",
            text[:-2],
            b"[" * 5000,
            nested,
            b"9" * 5000,
        ]
        return self.pick([*edits, text.decode().encode("utf-16"), json.dumps(self.json()).encode()])


def tensor(choices, dtype, shape):
    if choices.rarely():
        dtype = choices.pick(list(ITEM_BYTES))
    if choices.rarely():
        shape = choices.pick(SHAPES)
    single = struct.pack("<f", choices.pick(NUMBERS) if choices.rarely() else 0.5)
    item = {"F32": single, "BF16": single[2:]}.get(dtype) or choices.take(3) + b"\x21"
    size = math.prod(shape) * ITEM_BYTES[dtype]
    return dtype, shape, (item * (size // len(item) + 1))[:size]


def layer(choices, name, tensors, entries):
    """A sound layer of some kind, and then a few changes."""
    codes, descriptor = choices.pick(KINDS)
    shape = choices.pick(SHAPES) if choices.rarely() else (16, 16)
    parts = {"weight": tensor(choices, codes, shape), "bias": tensor(choices, "F32", (16,))}
    if choices.below(4) == 3:
        descriptor, stored = choices.pick(LOW_BIT)
        parts |= {part: tensor(choices, *kind) for part, kind in stored.items()}
    elif descriptor is not None:
        scale_shape = choices.pick([(), shape[:1], (*shape[:1], 1)])
        scale = tensor(choices, "F32", scale_shape if math.prod(scale_shape) < 99 else ())
        parts[choices.pick(["weight_scale", "scale_weight"])] = scale
        if choices.below(2):
            parts[choices.pick(["input_scale", "scale_input"])] = tensor(choices, "F32", ())
    if descriptor is not None or choices.rarely():
        descriptor = dict(descriptor or {})
        while choices.rarely():
            descriptor[choices.text(WORDS)] = choices.json()
        place = choices.below(4)
        if place < 2:
            text = choices.encoded(descriptor)
            parts["comfy_quant"] = "U8", (len(text),), text
        if place in (1, 2):
            entries[choices.pick([name, name.partition(".")[2], f"model.{name}"])] = descriptor
    while choices.rarely():
        parts[choices.text(PARTS)] = tensor(
            choices, choices.pick(["F32", "F8_E4M3", "I8"]), choices.pick(SHAPES)
        )
    if choices.rarely():
        del parts[choices.pick(list(parts))]
    tensors.update({f"{name}.{part}" if name else part: value for part, value in parts.items()})


def safetensors(tensors, metadata):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for key, (dtype, shape, values) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def gguf(choices):
    def count(number):
        return struct.pack("<Q", choices.pick(COUNTS) if choices.below(32) == 31 else number)

    def text(value):
        return count(len(encoded := value.encode("utf-8", "replace"))) + encoded

    def array(kind, items):
        return (
            struct.pack("<II", 9, choices.below(14) if choices.rarely() else kind)
            + count(len(items))
            + b"".join(items)
        )

    values = [text("general.architecture") + struct.pack("<I", 8) + text(choices.text(LAYERS))]
    values += [text("tokens") + array(8, [text("a"), text("")])] * choices.below(2)
    if choices.rarely():
        values.append(text("general.alignment") + struct.pack("<II", choices.pick([4, 6]), choices.below(65)))
    listed, data = [], b""
    for index in range(1 + choices.below(3)):
        kind, size, shape = choices.pick(GGUF_KINDS) if choices.below(2) else GGUF_KINDS[index]
        name = choices.text(LAYERS) if choices.rarely() else LAYERS[index]
        name += f".{choices.text(PARTS)}" if choices.rarely() else ".weight"
        if kind == 12 or choices.rarely():
            true = choices.pick(SHAPES[:14]) if choices.rarely() else (16, 64)
            values.append(
                text(f"comfy.gguf.orig_shape.{name}") + array(5, [struct.pack("<i", n) for n in true])
            )
        extents = b"".join(map(count, reversed(shape)))
        listed.append(
            text(name) + struct.pack("<I", len(shape)) + extents + struct.pack("<I", kind) + count(len(data))
        )
        size = size * math.prod(shape) // 256
        data += ((choices.take(1) + b"\x21\x21")[:2] * size)[:size] + bytes(-size % 32)
    header = (
        b"GGUF" + struct.pack("<I", 3) + count(len(listed)) + count(len(values)) + b"".join(values + listed)
    )
    return header + bytes(-len(header) % 32) + data


def damaged(choices, data):
    while choices.below(16) == 15:
        at = choices.below(256) * choices.below(8) % (len(data) + 1)
        data = choices.pick(
            [data[:at] + choices.take(1) + data[at + 1 :], data[:at], data + bytes(at), data[:-1], data[at:]]
        )
    return data


def build(choices):
    """The files of a folder by their names, and the name to open."""
    kind = choices.below(16)
    if kind >= 14:
        name = "m.safetensors" if kind == 15 else "m.safetensors.index.json"
        return {"a.safetensors": safetensors({}, {}), name: choices.take(len(choices.data))}, name
    if kind in (5, 9):
        return {"m.gguf": damaged(choices, gguf(choices))}, "m.gguf"
    tensors, entries = {}, {}
    prefix = choices.text(PREFIXES) if choices.below(2) else ""
    for index in range(1 + choices.below(3)):
        layer(
            choices, prefix + (choices.text(LAYERS) if choices.rarely() else LAYERS[index]), tensors, entries
        )
    if choices.rarely():
        tensors[prefix + choices.text(PARTS)] = tensor(choices, "F8_E4M3", choices.pick([(0,), (2,)]))
    metadata = {choices.text(["title", "int8_quantized", "modelspec.hash_sha256"]): choices.text(LAYERS)}
    if entries or choices.rarely():
        header = {"layers": entries} | ({choices.text(WORDS): choices.json()} if choices.rarely() else {})
        metadata["_quantization_metadata"] = choices.encoded(header).decode("utf-8", "replace")
    if kind < 10:
        return {"m.safetensors": damaged(choices, safetensors(tensors, metadata))}, "m.safetensors"

    count, pattern, first = 2 + choices.below(2), choices.pick(SHARD_NAMES), 1 - choices.rarely()
    names = [pattern.format(first + number, count) for number in range(count)]
    homes = {key: names[number % count] for number, key in enumerate(tensors)}
    files = {}
    for name in names:
        held = (
            {key: tensors[key] for key in tensors if homes[key] == name}
            if choices.below(16) < 15
            else tensors
        )
        files[name] = damaged(choices, safetensors(held, metadata))
    for name in ("m.safetensors.index.json", "m.safetensors.index.fp16.json")[: choices.pick([1, 0, 1, 2])]:
        while choices.rarely():
            homes[choices.text([*homes, "lost"])] = choices.pick([*STRANGE_NAMES, choices.json()])
        files[name] = choices.encoded({"weight_map": homes})
    if choices.rarely():
        del files[choices.pick(list(files))]
    return files, choices.pick([*files, "."])


def seeds(count):
    """Choices at random, and sound files for the fuzzer to change byte by byte."""
    generator = random.Random(0)
    for number in range(count):
        # Mostly small numbers, which are the sound choices.
        data = bytes(generator.randrange(256 if generator.random() < 0.4 else 7) for _ in range(160))
        yield data
        if number % 16 == 0:
            for name, content in build(Choices(data))[0].items():
                yield (b"\x0e" if name.endswith(".json") else b"\x0f") + content
