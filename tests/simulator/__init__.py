"""Runs RDNA code objects on the CPU, behind HIP's module API. See docs/simulator.md."""

from simulator.launches import Counts, Launch
from simulator.machine import Machine, simulate
from simulator.native import SimulatorError
from simulator.report import Report, count

__all__ = ["Counts", "Launch", "Machine", "Report", "SimulatorError", "count", "simulate"]
