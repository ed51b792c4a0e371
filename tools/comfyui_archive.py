"""Packs ComfyUI's custom node, with the contents of a release's wheels inside it.

A kernel wheel differs between systems and Pythons in its launchers alone, whose file names differ too. So
all of them unpack into one folder, and the node needs no installer.
"""

import zipfile
from pathlib import Path

from tools.environment import ROOT
from tools.version import VERSION

NAME = "kitchen-comfyui.zip"
# They describe one wheel of the ten.
_LEFT_OUT = (".dist-info/RECORD", ".dist-info/WHEEL")


def pack(dist: Path) -> Path:
    node = ROOT / "comfyui"
    own = [path for path in (*node.iterdir(), *node.glob("example_workflows/*")) if path.is_file()]
    files = {path.relative_to(node).as_posix(): path.read_bytes() for path in own}
    files |= {name: (ROOT / name).read_bytes() for name in ("LICENSE", "VERSION")}
    for wheel in sorted(dist.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            contents = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
        # Core reads this, to know that pip cannot mend it.
        contents[f"{wheel.name.partition('-')[0]}-{VERSION}.dist-info/INSTALLER"] = b"kitchen-comfyui\n"
        for name, data in contents.items():
            if not name.endswith(_LEFT_OUT) and files.setdefault(f"{VERSION}/{name}", data) != data:
                raise SystemExit(f"{name} in {wheel.name} differs from that of another wheel")
    # With no folder at the top, as the registry wants it and as Windows' "Extract All" expects.
    with zipfile.ZipFile(dist / NAME, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return dist / NAME
