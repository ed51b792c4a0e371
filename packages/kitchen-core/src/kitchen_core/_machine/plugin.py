"""What a kernel wheel declares through its entry point, and what its kernels are handed."""

import importlib
import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from kitchen_core._machine import code_archive, install_commands, launch_trace, platform
from kitchen_core._machine.platform import Device

# The one device with loops of its own, beside the portable ones.
HOPPER = "sm_90"
# As kitchen/host/queue.h words it. Status 2 is a full memory, which says nothing of the code.
_REFUSED = re.compile(r"loading code object .* \((?!2\))\d+\)$")


class UnavailableError(Exception):
    """A wheel cannot serve a device. `fix` is the command that mends it, where one does."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(f"{reason} (fix: {fix})" if fix else reason)
        self.reason = reason
        self.fix = fix


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A wheel's implementation of one op. `args` are the op's, checked, in its schema's order."""

    op: str
    # Kernels that share their device code. The first-use check passes or disables a family as a whole.
    family: str
    # run(gpu, outputs, *args) fills `outputs`.
    run: Callable[..., None]
    # declines(gpu, *args) gives the reason why valid input is beyond this kernel, or None.
    declines: Callable[..., str | None] | None = None
    # torch_is_faster(gpu, *args) makes the reference the default, without a warning.
    torch_is_faster: Callable[..., bool] | None = None
    # The element types that its device code multiplies, as shared/cmake/targets.json names them.
    needs: Collection[str] = ()
    # Whenever `run` hands its launchers only the tensors that it was given and `scratch`, it only launches.
    replayable: bool = False
    # variants(gpu) lists keyword arguments of `run` that force the device kernels which models get and tiny
    # samples do not. A check runs every sample under each, and the tuner picks one: each takes any call.
    variants: "Callable[[Gpu], Iterable[Mapping[str, Any]]] | None" = None


def describe_variant(variant: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in variant.items())


@dataclass(frozen=True, eq=False, kw_only=True)
class Plugin:
    """A wheel's manifest. Making one reads no file and loads no native code."""

    package: str
    # The `_sdk.INTERFACE` that the wheel was written for, as a literal.
    interface: int
    kernels: Sequence[Kernel]
    _gpus: "dict[Device, Gpu]" = field(default_factory=dict, init=False, repr=False)

    @property
    def wheel(self) -> str:
        return self.package.replace("_", "-")

    @cached_property
    def code_folder(self) -> Path:
        # Found by the launchers' module, since an editable install keeps the Python files elsewhere.
        spec = importlib.util.find_spec(f"{self.package}._launchers")
        if spec is None or spec.origin is None:
            raise UnavailableError(f"{self.wheel} has no launchers for this Python", self.reinstall_command())
        return Path(spec.origin).parent / "code"

    @cached_property
    def index(self) -> dict[str, Any]:
        """What the build recorded: see `write_index` in shared/cmake/targets.py."""
        try:
            return json.loads((self.code_folder / "index.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise UnavailableError(f"{self.wheel} is damaged: {error}", self.reinstall_command()) from error

    def reinstall_command(self) -> str:
        return install_commands.install(self.wheel, replace=True)

    def code_target(self, device: Device) -> str:
        """The built target that runs on `device`: its own, or else its family's generic one."""
        built = self.index["built"]
        matches = [name for name, entry in built.items() if device.target in (name, *entry["runs_on"])]
        if matches:
            return min(matches, key=lambda name: len(built[name]["runs_on"]))
        wanted = self.index["buildable"].get(device.target)
        if wanted is None:
            raise UnavailableError(f"Kitchen has no kernels for {device.target}")
        raise UnavailableError(
            f"{self.wheel} was built for {', '.join(built)}, not for {device.target}",
            install_commands.install(self.wheel, targets=[*built, wanted]),
        )

    def images(self, target: str) -> list[str]:
        """The stems of the .hip files that were compiled for a built target."""
        return self.index["built"][target]["images"]

    def read_image(self, target: str, image: str) -> bytes:
        """The code object of one of `images(target)`."""
        archive = self.code_folder / self.index["built"][target]["isa"] / f"{image}.tar.xz"
        try:
            return code_archive.read(archive, target)
        except (OSError, ValueError) as error:
            reason = f"{self.wheel} is damaged: {archive} cannot be read: {error}"
            raise UnavailableError(reason, self.reinstall_command()) from error

    def gpu(self, device: Device) -> "Gpu":
        """This wheel on `device`. Raises UnavailableError, which is never cached."""
        return self._gpus.get(device) or self._gpus.setdefault(device, Gpu(self, device))


class Gpu:
    """One wheel's launchers, bound to one device. Each code object loads at its first launch."""

    def __init__(self, plugin: Plugin, device: Device) -> None:
        self.device = device
        self.code_target = plugin.code_target(device)
        self.isa: str = plugin.index["built"][self.code_target]["isa"]
        family = plugin.index["families"][self.isa]
        # The element types that it multiplies.
        self.elements = frozenset(family["multiplies"])
        if device.wave_size != plugin.index["wave_size"]:
            raise UnavailableError(
                f"{plugin.wheel} was built for waves of {plugin.index['wave_size']} lanes, "
                f"and {device.name} runs {device.wave_size}"
            )
        try:
            self.launchers = importlib.import_module(f"{plugin.package}._launchers")
        except ImportError as error:
            raise UnavailableError(
                f"the launchers of {plugin.wheel} do not load: {error}", plugin.reinstall_command()
            ) from error
        try:
            self._context = self.launchers.Context(
                platform.current.runtime_library(device),
                device.backend == "cuda",
                device.index,
                family,
                device.multiprocessors,
                partial(plugin.read_image, self.code_target),
            )
        except (OSError, RuntimeError) as error:
            runtime = f"HIP {torch.version.hip}" if torch.version.hip else device.backend
            raise UnavailableError(f"torch's {runtime} runtime cannot be used: {error}") from error
        if device.target == HOPPER:
            self._context.hopper = not held_to_portable
            _hoppers.add(self)
        self._bound: dict[str, Callable[..., Any]] = {}
        self._in_order = {name: itemgetter(*names) for name, names in self.launchers.FIELDS.items()}
        self.plugin = plugin
        self.kernels = [kernel for kernel in plugin.kernels if self.elements.issuperset(kernel.needs)]
        # Families that have not passed the first-use check.
        self.untrusted = {kernel.family for kernel in self.kernels}
        # The reason, by family.
        self.disabled: dict[str, str] = {}

    @property
    def hopper(self) -> bool:
        """Whether Hopper's own loops may run."""
        return self._context.hopper

    @property
    def loaded_kernels(self) -> list[str]:
        """The names of those that have been launched."""
        return self._context.loaded_kernels()

    def launch(self, launcher: str, /, *args: Any, **fields: Any) -> Any:
        """Call a launcher on the device's current stream. Tensors, and None, become addresses.

        One that is bound with KITCHEN_FIELD takes `fields`, and any other `args`.
        """
        if fields:
            args = self._in_order[launcher](fields)
        bound = self._bound.get(launcher) or self._bound.setdefault(
            launcher, partial(getattr(self.launchers, launcher), self._context)
        )
        if trace := launch_trace.current.trace:
            trace.launches.append((bound, self.device, args))
        try:
            return platform.current.launch(bound, self.device, args)
        except RuntimeError as error:
            if _REFUSED.match(str(error)):
                raise RuntimeError(f"{error}. {self._why_refused()}") from None
            raise

    def _why_refused(self) -> str:
        wheel, built, target = self.plugin.wheel, self.plugin.index["built"], self.device.target
        exact = self.plugin.index["buildable"].get(target, self.code_target)
        if self.code_target != exact:
            return (
                f"{wheel} has only generic code for {target} ({self.code_target}), which HIP 6.3 and older "
                "refuse, as do Windows drivers from before May 2026. Install the release wheels, or build "
                f"for the card: {install_commands.install(wheel, targets=[*built, exact])}"
            )
        return (
            f"The driver refuses the code for {target}, so it is older than the card needs or {wheel} is "
            f"damaged. Update the driver, or reinstall: {self.plugin.reinstall_command()}"
        )


# Those that have Hopper's own loops, and whether they are held to the portable ones.
_hoppers: "WeakSet[Gpu]" = WeakSet()
held_to_portable = False


@contextmanager
def portable_loops() -> Iterator[None]:
    """Keep Hopper to the loops that a Radeon runs, in every wheel and thread, while the context lasts."""

    def switch(portable: bool) -> None:
        global held_to_portable
        held_to_portable = portable
        for gpu in _hoppers:
            gpu._context.hopper = not portable

    previous = held_to_portable
    switch(True)
    try:
        yield
    finally:
        switch(previous)
