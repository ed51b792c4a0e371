"""Finds a kernel's steady-state loop from the instructions that it executed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx

from simulator.launches import Counts, Instruction


@dataclass(frozen=True)
class Loop:
    iterations: int  # of all waves together
    body: Sequence[Instruction]

    @property
    def counts(self) -> Counts:
        """For one iteration of one wave, on average."""
        return Counts.of(((line.kind, line.tally) for line in self.body), per=self.iterations)

    def mnemonics(self, kind: str) -> dict[str, float]:
        """How often an iteration runs each instruction of a kind, the most frequent first."""
        executed: Counter[str] = Counter()
        for line in self.body:
            if line.kind == kind:
                executed[line.text.split()[0]] += line.tally.executed
        return {name: count / self.iterations for name, count in executed.most_common()}


def _flow(profile: Sequence[Instruction]) -> networkx.DiGraph:
    """The steps that some wave did take."""
    graph = networkx.DiGraph()
    for line in profile:
        graph.add_node(line.address)
        if line.tally.taken:
            graph.add_edge(line.address, line.branch_target)
        if line.tally.taken < line.tally.executed and not line.text.startswith(("s_endpgm", "s_setpc")):
            graph.add_edge(line.address, line.address + line.size)
    return graph


def steady_state(profile: Sequence[Instruction]) -> Loop | None:
    """The busiest loop, judged by matrix instructions if the kernel has any.

    It must do a quarter of the kernel's work. A loop inside it takes its place by doing most of its own.
    """
    lines = {line.address: line for line in profile}
    graph = _flow(profile)
    counted = {line.address for line in profile if line.kind == "matrix"} or set(lines)

    def work(addresses: set[int]) -> int:
        return sum(lines[address].tally.executed for address in addresses & counted)

    loop, inside, to_beat = None, set(lines), work(counted) / 4
    while True:
        cycles = networkx.strongly_connected_components(graph.subgraph(inside))
        body = max((cycle for cycle in cycles if len(cycle) > 1), key=work, default=None)
        if body is None or work(body) <= to_beat:
            return loop
        entries = [address for address in body if not body.issuperset(graph.predecessors(address))]
        head = max(entries or [min(body)], key=lambda address: lines[address].tally.executed)
        loop = Loop(lines[head].tally.executed, [lines[address] for address in sorted(body)])
        graph.remove_edges_from([(address, head) for address in body])
        inside, to_beat = body, work(body) / 2
