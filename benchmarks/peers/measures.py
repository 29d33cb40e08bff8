"""The trials. Each adds its readings to `Readings`, under a measure and a launcher's name."""

import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from .launchers import DDPWATCH, TORCHRUN, WARM, Launcher
from .trial import Stage, Trial, alive

Readings = dict[str, dict[str, list[float]]]
STEPS_S = {"1 ms": 0.001, "100 ms": 0.1}
DEADLOCK_STEPS_S = (0.1, 0.9)
_ROWS = {"1 ms": 8, "100 ms": 2048}
_DEADLOCK = {"deadlock": True}


def _light(name: str, step_s: float, steps: int) -> dict:
    """Steps that leave the CPU idle, as a GPU's do."""
    return {"name": name, "steps": steps, "sleep_s": step_s}


@dataclass
class Bench:
    stage: Stage
    window_s: float
    readings: Readings = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    _phases: dict[str, dict] = field(default_factory=dict)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def _add(self, measure: str, launcher: Launcher, value: float) -> None:
        self.readings[measure][launcher.name].append(value)

    def calibrate(self) -> None:
        """Size the steps, once for all launchers. This fills the compiler's cache too."""
        phases = [
            {"name": f"{size}, {way}", "rows": _ROWS[size], "compiled": way == "compiled"}
            for way in ("eager", "compiled")
            for size in STEPS_S
        ]
        trials = [
            {**phase, "name": f"{phase['name']} {passes}", "passes": passes, "steps": 300 // passes}
            for phase in phases
            for passes in (1, 10)
        ]
        with Trial(self.stage, TORCHRUN, [trials]) as trial:
            for phase in phases:
                one, ten = (trial.reach(f"{phase['name']} {n}")["step_s"] for n in (1, 10))
                pass_s = max((ten - one) / 9, ten / 50)
                extra = max(0, round((STEPS_S[phase["name"].partition(",")[0]] - one) / pass_s))
                steps = max(2, round(self.window_s / (one + extra * pass_s)))
                self._phases[phase["name"]] = {**phase, "passes": 1 + extra, "steps": steps}

    def _kill(self, trial: Trial, measure: str, launcher: Launcher) -> None:
        time.sleep(self._random.random() / 2)  # at no fixed point of any launcher's polling
        self._add(measure, launcher, trial.kill_a_rank())

    def _deadlock(self, trial: Trial, step_s: float) -> None:
        began = trial.reach("deadlock")["at"]
        trial.wait_until(lambda: not any(map(alive, trial.ranks.values())))
        self._add(f"gone {step_s}", DDPWATCH, time.time() - began)
        stamp = trial.event("hang_detected")["timestamp"].replace("Z", "+00:00")
        self._add(f"verdict {step_s}", DDPWATCH, datetime.fromisoformat(stamp).timestamp() - began)

    def whole_life(self, launcher: Launcher) -> None:
        """Launch, eager steps, a kill, compiled steps and, for ddpwatch, a deadlock."""
        eager = [phase for phase in self._phases.values() if not phase["compiled"]]
        compiled = [phase for phase in self._phases.values() if phase["compiled"]]
        last = [_light("slow", DEADLOCK_STEPS_S[1], 5), _DEADLOCK] if launcher is DDPWATCH else []
        with Trial(self.stage, launcher, [eager, compiled + last]) as trial:
            self._add("launch", launcher, trial.first_step() - trial.began)
            for phase in eager:
                self._add(phase["name"], launcher, trial.reach(phase["name"])["step_s"] * 1000)
            for measure, size in zip(("node memory", "rank memory"), trial.memory(), strict=True):
                self._add(measure, launcher, size)
            self._kill(trial, "cold", launcher)
            for phase in compiled:
                self._add(phase["name"], launcher, trial.reach(phase["name"])["step_s"] * 1000)
            if last:
                self._deadlock(trial, DEADLOCK_STEPS_S[1])

    def warm_life(self) -> None:
        """A kill with standbys ready, then a deadlock."""
        second = [_light("quick", DEADLOCK_STEPS_S[0], 15), _DEADLOCK]
        with Trial(self.stage, WARM, [[], second]) as trial:
            trial.first_step()
            trial.event("standby_ready")
            self._add("standby memory", WARM, trial.memory()[0])
            self._kill(trial, "warm", DDPWATCH)
            trial.event("warm_restart")
            self._deadlock(trial, DEADLOCK_STEPS_S[0])

    def long_run(self, short_s: float) -> None:
        """The whole job's memory after `short_s` of 1 ms steps, and after ten times that."""
        phase = {**self._phases["1 ms, eager"], "steps": None}
        with Trial(self.stage, DDPWATCH, [[phase]]) as trial:
            trial.first_step()
            sizes = []
            for pause_s in (short_s, 9 * short_s):
                time.sleep(pause_s)
                node, rank = trial.memory()
                sizes.append(node + 2 * rank)
            self._add("growth", DDPWATCH, sizes[1] - sizes[0])
