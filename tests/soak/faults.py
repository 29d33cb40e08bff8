"""The seeded plan of a chaos run: one fault for each attempt."""

import random
from dataclasses import dataclass

RANKS = 3  # so that there is a majority
SIGNALS = ("SIGKILL", "SIGSTOP")
KINDS = (*SIGNALS, "mismatch", "lock", "exception")
START_UP = ("spawn", "import", "init", "model")
TRAINING = ("forward", "backward", "optimizer")
_LONGEST_DELAY_S = {"spawn": 0.0, "import": 1.5, "init": 0.3, "model": 1.0}


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    moment: str
    step: int = 0  # of this attempt
    delay_s: float = 0.0  # of a signal, after the moment
    # A second signal, for another rank while the job is being ended, or else for a standby.
    echo: str | None = None


def _moments(kind):
    if kind == "mismatch":
        return (), ("forward", "optimizer")
    return START_UP if kind in SIGNALS else START_UP[1:], TRAINING


def plan(seed, count):
    draw, faults, kinds = random.Random(seed), [], []
    while len(faults) < count:
        kinds = kinds or draw.sample(KINDS, len(KINDS))
        kind, last_two = kinds.pop(), faults[-2:]
        # Three like failures in a row end a job, and each that comes early doubles the back-off.
        ranks = [r for r in range(RANKS) if [fault.rank for fault in last_two] != [r, r]]
        early, late = _moments(kind)
        if early and draw.random() < 0.5 and [fault.step for fault in last_two] != [0, 0]:
            moment, step = draw.choice(early), 0
        else:
            moment, step = draw.choice(late), draw.randint(4, 12)
        delay_s = draw.uniform(0, _LONGEST_DELAY_S.get(moment, 0.02)) if kind in SIGNALS else 0.0
        echo = draw.choice([None, None, None, *SIGNALS])
        faults.append(Fault(kind, draw.choice(ranks), moment, step, round(delay_s, 4), echo))
    return faults
