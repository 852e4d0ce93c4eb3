"""Runs the contestants interleaved, and files their samples and failures."""

import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import parse, process
from .contestants import Contestant
from .mps import Mps
from .results import FLOOR, US, WITHOUT_MPS, Cell, Result
from .rows import COLLECTIVES, FAR, MPI_ROUTES, NEAR, SCALE_LAUNCHES, Case

# In mpibench every rank sends at least once in each round, and no size has fewer rounds than this.
_FEWEST_ROUNDS = 18
# The cores stay in a state for seconds, so a launch that depends on it must take about one.
_SIZES_AT_ONCE = 8
# The samples that `fill` wants of each contestant in each state.
_ENOUGH = 3


class OutOfTime(Exception):
    """The time budget is spent."""


@dataclass
class Race:
    """Fills in `results`, and calls `save` after each launch. `cores` tells their state."""

    results: list[Result]
    contestants: list[Contestant]
    floor: Path | None
    deadline: float
    ends_at: float = math.inf
    save: Callable[[], None] = lambda: None
    notes: list[str] = field(default_factory=list)
    scale: Path | None = None
    mps: Mps | None = None
    cores: Callable[[], str | None] | None = None
    dropped: int = 0

    def run(self, repetitions: int) -> None:
        by_case = {(result.row.case, result.row.size): result for result in self.results}
        for (case, size), result in by_case.items():
            if case.against_itself and (twin := by_case.get((replace(case, mps=False), size))):
                result.cells[WITHOUT_MPS] = twin.cells.setdefault(US, Cell())
        heats = self._heats()
        with_mps = [heat for heat in heats if heat[0].row.case.mps]
        without = [heat for heat in heats if not heat[0].row.case.mps]

        for repetition in range(repetitions):
            progress = f"[{repetition + 1}/{repetitions}]"
            self._run_scale(progress)
            self._run_floor(progress)
            self._run_heats(progress, repetition, without)
            if self.mps and with_mps:
                with self.mps.running():
                    self._run_heats(progress, repetition, with_mps)

    def fill(self, seconds: float) -> None:
        """Launches more wherever the cores' present state has few samples, the fewest first."""
        ends_at, heats = time.monotonic() + seconds, self._heats()
        entries = deque((heat, contestant) for heat in heats for contestant in self.contestants)

        def count(entry: tuple[list[Result], Contestant], state: str | None) -> int:
            heat, name = entry[0], entry[1].name
            cells = [it.cells.get(name) for it in heat if it.row.cores == state]
            return min((len(it.samples) for it in cells if it and not it.failure), default=_ENOUGH)

        while self.cores and time.monotonic() < ends_at:
            if all(count(entry, state) >= _ENOUGH for entry in entries for state in (NEAR, FAR)):
                return
            state = self.cores()
            entry = min(entries, key=lambda entry: count(entry, state))
            if count(entry, state) >= _ENOUGH:
                time.sleep(0.3)
                continue
            self._run_heat(f"[{state}]", entry[1], entry[0])
            # Last among equals, in case its launches never count.
            entries.remove(entry)
            entries.append(entry)

    def _heats(self) -> list[list[Result]]:
        """A heat is the rows that an MPI serves with one launch."""
        alike: dict[Case, list[Result]] = defaultdict(list)
        for result in self.results:
            if result.row.case.kind != "scale":
                alike[result.row.case.plain].append(result)
        heats = []
        for results in alike.values():
            sizes = sorted({result.row.size for result in results})
            for first in range(0, len(sizes), _SIZES_AT_ONCE):
                some = sizes[first : first + _SIZES_AT_ONCE]
                heats.append([result for result in results if result.row.size in some])
        return heats

    def _run_heats(self, progress: str, repetition: int, heats: list[list[Result]]) -> None:
        for heat in heats:
            # A different one goes first each time.
            for turn in range(len(self.contestants)):
                contestant = self.contestants[(turn + repetition) % len(self.contestants)]
                self._run_heat(progress, contestant, heat)

    def _run_scale(self, progress: str) -> None:
        for arguments, modes in SCALE_LAUNCHES.items():
            results = [result for result in self.results if result.row.case.mode in modes]
            if not (self.scale and results):
                continue
            label = f"scale {arguments[0]}"
            ended = self._launch(f"{progress} {label}", [str(self.scale), *arguments], {})
            for result in results:
                row, cell = result.row, result.cells.setdefault(US, Cell())
                values = parse.values(ended.output, row.case)
                if row.size not in values:
                    cell.failure = result.growth.failure = _failure(ended)
                    continue
                cell.samples.append(values[row.size])
                if row.base:
                    result.growth.samples.append(values[row.size] / values[row.base])
            self._finish(label, ended, complete=True)

    def _run_floor(self, progress: str) -> None:
        if not self.floor or not any(r.row.case.mode in ("lat", "work") for r in self.results):
            return
        ended, state = self._launch_in_a_state(f"{progress} {FLOOR}", [str(self.floor)], {})
        for result in self.results:
            value = parse.floors(ended.output, result.row.case).get(result.row.size)
            if value and result.row.cores == state:
                result.cells.setdefault(FLOOR, Cell()).samples.append(value)
        self._finish(FLOOR, ended, complete=True)

    def _run_heat(self, progress: str, contestant: Contestant, heat: list[Result]) -> None:
        cases: dict[Case, dict[int, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in heat:
            case = contestant.runs(result.row.case)
            if case and not result.cells.setdefault(contestant.name, Cell()).failure:
                cases[case][result.row.size].append(result)

        for case, waiting in cases.items():
            label = f"{contestant.name} {case}"
            # Only a failure calls for a second launch, with the sizes that it kept from running.
            while sizes := sorted(waiting):
                command = contestant.command(case, sizes)
                clients = self._mps_clients()
                ended, state = self._launch_in_a_state(
                    f"{progress} {label}", command, contestant.environment
                )
                settled = settle(ended, case, sizes)
                if case.mps and self._mps_clients() - clients < case.ranks:
                    settled = dict.fromkeys(
                        sizes, "no MPS" if ended.status == 0 else _failure(ended)
                    )
                for size, outcome in settled.items():
                    for result in waiting.pop(size):
                        cell = result.cells[contestant.name]
                        if isinstance(outcome, str):
                            cell.failure = outcome
                        elif result.row.cores == state:
                            cell.samples.append(outcome)
                self._finish(label, ended, not any(isinstance(o, str) for o in settled.values()))

    def _mps_clients(self) -> int:
        return self.mps.clients() if self.mps else 0

    def _launch_in_a_state(
        self, label: str, command: list[str], environment: dict[str, str]
    ) -> tuple[process.Ended, str | None]:
        """Also gives the state of the cores throughout. If they moved, it tries once more."""
        if not self.cores:
            return self._launch(label, command, environment), None
        for _ in range(2):
            before = self.cores()
            ended = self._launch(label, command, environment)
            if before and before == self.cores():
                return ended, before
            self.dropped += 1
            if ended.status != 0:
                break
        return ended, None

    def _launch(self, label: str, command: list[str], environment: dict[str, str]) -> process.Ended:
        start = time.monotonic()
        left = self.ends_at - start
        if left <= 0:
            raise OutOfTime
        print(f"{label} ... ", end="", file=sys.stderr, flush=True)
        environment = environment | (self.mps.environment if self.mps else {})
        ended = process.run(command, environment, min(self.deadline, left))
        print(f"{time.monotonic() - start:.1f} s", file=sys.stderr)
        if ended.status is None and left < self.deadline:
            raise OutOfTime
        return ended

    def _finish(self, label: str, ended: process.Ended, complete: bool) -> None:
        if ended.status != 0 or not complete:
            how = "passed its deadline" if ended.status is None else f"status {ended.status}"
            said = " ".join(
                word for word in (ended.errors or ended.output).split() if word.strip("-")
            )
            self.notes.append(f"{label}: {how}: {said[:400]}")
            print(f"  {self.notes[-1]}", file=sys.stderr)
        self.save()


def settle(ended: process.Ended, case: Case, sizes: Sequence[int]) -> dict[int, float | str]:
    """A value or a failure for each size that a launch decided, which is at least one."""
    printed = parse.values(ended.output, case)
    settled: dict[int, float | str] = {size: printed[size] for size in sizes if size in printed}
    missing = [size for size in sizes if size not in settled]
    wrong = parse.wrong_size(ended.errors)
    if wrong is not None and wrong in sizes:
        return settled | {wrong: "wrong data"}
    if case.via in MPI_ROUTES and not _carried(ended, case, len(settled)):
        # A rank that dies prints no counters, so its earlier times have no proof either.
        return dict.fromkeys(sizes, "not carried" if ended.status == 0 else _failure(ended))
    # Sizes run in order, so the first one missing is to blame, unless nothing ran at all.
    return settled | dict.fromkeys(missing[:1] if settled else missing, _failure(ended))


def _carried(ended: process.Ended, case: Case, sizes: int) -> bool:
    """Whether every rank's counters show that the MPI sent its messages through nearwire."""
    read = parse.collectives_run if case.mode in COLLECTIVES else parse.messages_sent
    counts = read(ended.errors)
    return sum(count >= _FEWEST_ROUNDS * sizes for count in counts) >= case.ranks


def _failure(ended: process.Ended) -> str:
    return "hung" if ended.status is None else "failed"
