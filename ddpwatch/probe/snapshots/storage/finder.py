"""At the start of a loop, the ranks agree on the newest whole set that is this call's."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from typing import Any, NamedTuple

from ...mailbox import is_running
from ..identity import Identity
from ..peers import Peers
from . import parts
from .fetcher import Fetcher, Part
from .parts import Head, RescueError, SetName

OWN = 2  # this run's
GIVEN = 1  # the one in --resume-from
EARLIER = 0  # any other run's
MAX_SETS = 6
MAX_SIMILAR = 50


class Places(NamedTuple):
    """Where snapshots are, and what the watchdog says of this run."""

    memory: str
    disk: str
    given: dict[str, list[str]]  # the jobs of --resume-from, with their folders
    run: str
    attempt: str
    keeps_variables: bool  # every attempt has the same environment


class Found(NamedTuple):
    job: str  # the folder that this call's snapshots go to
    generation: int
    part: Part | None = None
    given: bool = False  # it is from --resume-from, so the script may have changed
    news: str | None = None  # why a rescue was passed over


class Finder:
    """Every rank must call `find`. If one raises RescueError, all do."""

    def __init__(self, peers: Peers, places: Places, identity: Identity, name: str) -> None:
        """`name` is rank 0's `family.prefix`."""
        self._peers = peers
        self._places = places
        self._identity = identity
        self._family, _, self._prefix = name.rpartition(".")
        self._folders: dict[str, list[str]] = {}

    def find(self, least_step: int, *, load: bool) -> Found:
        """Without `load`, it reads only what is needed to tell whose a set is."""
        plan = self._peers.decide(self._offer(), _candidates)
        news = None
        dismissed = set()
        for job, words, claim, world, step in plan["sets"]:
            if job in dismissed:
                continue
            name = SetName(*words)
            folders = self._folders.get(job, [])
            target = self._new_job() if claim == GIVEN else job
            fetcher = Fetcher(self._peers, name, world, folders, f"{self._places.disk}/{target}")
            if (part := fetcher.fetch(["facts"], check_owner=claim != OWN)) is None:
                news = news or f"some ranks' parts of step {step} are lost, as with their node"
                continue
            if claim != GIVEN:
                strict = claim != OWN or plan["own_jobs"] > 1
                if reason := self._peers.decide(self._differences(part, strict), _reason):
                    dismissed.add(job)
                    if claim != OWN:
                        news = news or self._another_job(job, step, reason)
                    continue
            generation = plan["generations"].get(target, 0) + 1
            if self._peers.decide(step < least_step, any):
                return Found(target, generation)
            if load and (part := fetcher.fetch(None, check_owner=claim != OWN)) is None:
                news = news or f"some ranks' parts of step {step} are lost, as with their node"
                continue
            return Found(target, generation, part, claim == GIVEN, news)
        if plan["error"]:
            raise RescueError(plan["error"])
        if not self._peers.rank and not plan["own_jobs"]:
            news = news or plan["incomplete"] or self._similar()
        unused = [job for job in plan["empty"] if job not in dismissed]
        return Found(unused[0] if unused else self._new_job(), 1, news=news)

    def _new_job(self) -> str:
        return f"{self._family}.{self._prefix}.{self._peers.session[:6]}"

    def _offer(self) -> dict[str, Any]:
        places = self._places
        for root in (places.memory, places.disk):
            with contextlib.suppress(OSError):
                for job in filter(parts.JOB_NAME.fullmatch, parts.names_in(root)):
                    if job.split(".")[2] == self._prefix:
                        self._folders.setdefault(job, []).append(f"{root}/{job}")
        matching = set(self._folders)
        for job, folders in places.given.items():
            self._folders.setdefault(job, []).extend(folders)
        return {job: self._describe(job, job in matching) for job in self._folders}

    def _describe(self, job: str, has_our_key: bool) -> dict[str, Any]:
        places = self._places
        memory = f"{places.memory}/{job}"
        offer: dict[str, Any] = {"sets": [], "error": None, "in_use": False, "fit": 0}
        offer["own"] = has_our_key and os.path.isdir(memory)
        offer["earlier"] = has_our_key
        finished = f"{parts.FINISHED}{places.attempt}."
        markers = parts.names_in(memory)
        users = (name[len(parts.USER) :] for name in markers if name.startswith(parts.USER))
        offer["in_use"] = any(map(is_running, users)) or any(
            n.startswith(finished) for n in markers
        )
        for folder in self._folders[job]:
            try:
                for name, ranks in sorted(parts.sets_in(folder).items())[-MAX_SETS:]:
                    rank = self._peers.rank if self._peers.rank in ranks else ranks[0]
                    with contextlib.suppress(FileNotFoundError):
                        head = parts.read_head(f"{folder}/{name.head_file(rank)}")
                        mask = hex(sum(1 << each for each in ranks))
                        offer["sets"].append([name, mask, head["world"], head["step"]])
                        offer["own"] |= has_our_key and head["run"] == places.run
                        offer["in_use"] |= is_running(head["writer"])
                        offer["fit"] = self._fit(head) if job in places.given else 0
            except RescueError as error:
                offer["error"] = str(error)
            except OSError as error:
                offer["error"] = str(parts.damaged(folder, error.strerror or "it can't be read"))
        if job in places.given and offer["error"]:
            offer["fit"] = offer["fit"] or 1
        return offer

    def _fit(self, head: Head) -> int:
        """Tells how well a given job's call matches ours. The call's own line may be edited."""
        then = head["call"]
        now = self._identity.call
        if all(then[name] == now[name] for name in ("site", "variables", "repeat")):
            return 2
        return int(all(then[name] == now[name] for name in ("variables", "nth")))

    def _differences(self, part: Part, strict: bool) -> dict[str, Any]:
        identity = self._identity
        facts = part.facts()
        own_run = part.head["run"] == self._places.run and self._places.keeps_variables
        return {
            "variables": identity.changed_variables(facts, only_experiments=not own_run),
            "files": identity.changed_files(facts, part.head["began"]) if strict else [],
            "written": part.head["written"],
            "seed": strict and facts["seed"] != identity.facts["seed"],
        }

    def _another_job(self, job: str, step: int, reason: str) -> str:
        path = f"{self._places.disk}/{job}"
        return (
            f"{path} has step {step} of another job, since {reason}. It is kept, and this job"
            f" starts afresh. To go on from it anyway, add --resume-from {shlex.quote(path)}"
        )

    def _similar(self) -> str | None:
        """Describes the rescue of this script that differs least from this job."""
        disk = self._places.disk
        found = []
        with contextlib.suppress(OSError):
            jobs = [job for job in parts.names_in(disk) if job.startswith(f"{self._family}.")]
            for job in sorted(set(jobs) - self._folders.keys())[:MAX_SIMILAR]:
                with contextlib.suppress(OSError, RescueError, ValueError):
                    name, ranks = max(parts.sets_in(f"{disk}/{job}").items())
                    head = parts.read_head(f"{disk}/{job}/{name.head_file(ranks[0])}")
                    section = head["sections"]["facts"]
                    facts = parts.read_file(f"{disk}/{job}/{section['file']}", section["size"])
                    reasons = self._identity.key_differences(json.loads(facts)["key"])
                    if (
                        reasons
                        and head["run"] != self._places.run
                        and not is_running(head["writer"])
                    ):
                        found.append((len(reasons), job, head["step"], " and ".join(reasons)))
        return self._another_job(*min(found)[1:]) if found else None


def _reason(differences: list[dict[str, Any]]) -> str | None:
    written = {path for each in differences for path in each["written"]}
    files = [path for each in differences for path in each["files"] if path not in written]
    variables = [name for each in differences for name in each["variables"]]
    if files:
        return f"{os.path.relpath(files[0])} differs"
    if variables:
        return f"the variable {variables[0]} differs"
    return "its random seed differs" if any(each["seed"] for each in differences) else None


def _candidates(offers: list[dict[str, Any]]) -> dict[str, Any]:
    """Lists the sets of which every head is somewhere, in the order in which to try them."""
    plan: dict[str, Any] = {"generations": {}, "empty": [], "own_jobs": 0}
    plan["error"] = plan["incomplete"] = None
    ranked = []
    best_fit = max((each["fit"] for offer in offers for each in offer.values()), default=0)
    for job in sorted({job for offer in offers for job in offer}):
        views = [offer[job] for offer in offers if job in offer]
        is_own = any(view["own"] for view in views)
        plan["own_jobs"] += is_own
        is_given = best_fit and any(view["fit"] == best_fit for view in views)
        is_earlier = not best_fit and any(view["earlier"] for view in views)
        if not is_given and any(view["in_use"] for view in views):
            continue
        if not (is_own or is_given or is_earlier):
            continue
        sets: dict[SetName, list[int]] = {}
        for name, mask, world, step in (each for view in views for each in view["sets"]):
            sets.setdefault(SetName(*name), [0, world, step])[0] |= int(mask, 16)
        plan["generations"][job] = max((name.generation for name in sets), default=0)
        whole = [name for name, (mask, world, _) in sets.items() if mask == (1 << world) - 1]
        if error := next((view["error"] for view in views if view["error"]), None):
            return {**plan, "sets": [], "error": error}
        if is_own and not sets:
            plan["empty"].append(job)
        elif not whole and not is_own and sets:
            plan["incomplete"] = f"the rescue {job} lacks the parts of some ranks; it is kept"
            plan["error"] = plan["incomplete"] if is_given else plan["error"]
        claim = OWN if is_own else GIVEN if is_given else EARLIER
        furthest = sets[max(whole)][2] if whole else 0
        ranked += [((claim, furthest, job, name), sets[name]) for name in whole]
    ranked.sort(reverse=True)
    plan["sets"] = [[job, name, claim, *facts[1:]] for (claim, _, job, name), facts in ranked]
    return plan
