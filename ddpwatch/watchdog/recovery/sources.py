"""Checks the folder of --rescue, and finds what --resume-from names, before any rank starts."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ddpwatch.model import EventName, UsageError, decode
from ddpwatch.probe.snapshots.storage import parts
from ddpwatch.probe.snapshots.storage.parts import RescueError
from ddpwatch.report import run_finder, run_records
from ddpwatch.settings import Settings
from ddpwatch.watchdog.recovery import archive, export

IN_RUN = "rescue"  # the folder, in a run's own, that stands in for --rescue
_NODES_FOLDERS = ("*", "*/*")  # under --dir; train.sbatch adds a level


@dataclass(frozen=True)
class Given:
    """Either jobs, each with the folders that hold its parts, or a rescue.pt that stands alone."""

    jobs: dict[str, list[str]] = field(default_factory=dict)
    file: str | None = None


@dataclass(frozen=True)
class _RescueEvent:
    event: str = ""
    folder: str | None = None


def check_folder(folder: Path) -> None:
    path = folder / export.FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"--rescue: can't write to {str(folder)!r} ({error.strerror}); choose another folder"
        ) from None
    is_anothers = path.is_file() and not os.access(path, os.R_OK)
    is_sound = path.is_file() and export.comment_of(path) is not None
    if os.path.lexists(path) and not (is_anothers or is_sound):
        raise UsageError(
            f"--rescue: {str(path)!r} is damaged. It is kept; move it away to go on without it"
        )


def find(word: str, settings: Settings, own_run: Path) -> Given:
    """`word` is a run's name or id, a job's name, or the path of a run, a job or a rescue.pt."""
    try:
        path = Path(os.path.expanduser(word)).absolute()
        if os.path.exists(path):
            return _at(path, settings)
        if parts.JOB_NAME.fullmatch(word):  # a node that is new to the job has none of its parts
            return _with_folders([], settings, {word: []})
        return _at(_run(word, settings.dir, own_run), settings)
    except (RescueError, UsageError) as error:
        raise UsageError(f"--resume-from: {error}") from None
    except OSError as error:
        raise UsageError(f"--resume-from: can't read {word!r} ({error.strerror})") from None


def _run(word: str, parent: Path, own_run: Path) -> Path:
    """This run, which has begun already, may have the same name as the one that is meant."""
    runs = [run for run in run_finder.all_runs(parent)[0] if run.absolute() != own_run]
    named = (r for r in run_records.newest_first(runs) if r.run_id == word or r.goes_by(word))
    if (record := next(named, None)) is None:
        raise UsageError(
            f"{word!r} is neither a path nor the name or id of a run in {str(parent)!r};"
            f" {run_records.suggest('runs', parent)} lists them"
        )
    # A run that failed as it started has no rescue, and an earlier one of that name may.
    with_rescue = (each for each in (record, *named) if _jobs_of_run(each.folder))
    return next(with_rescue, record).folder.absolute()


def _jobs_in(folder: Path) -> list[Path]:
    names = filter(parts.JOB_NAME.fullmatch, parts.names_in(str(folder)))
    return [folder / name for name in sorted(names) if parts.sets_in(str(folder / name))]


def _jobs_of_run(run: Path) -> list[Path]:
    found = _jobs_in(run / IN_RUN)
    with contextlib.suppress(FileNotFoundError), open(run / run_finder.EVENTS, "rb") as lines:
        for line in (line for line in lines if b'"rescue_' in line):
            with contextlib.suppress(ValueError):
                logged = decode(line, _RescueEvent)
                if (
                    logged.event in (EventName.RESCUE_SAVED, EventName.RESCUE_KEPT)
                    and logged.folder
                ):
                    found.append(Path(logged.folder))
    return [folder for folder in dict.fromkeys(found) if parts.sets_in(str(folder))]


def _at(path: Path, settings: Settings) -> Given:
    if not path.is_dir():
        parts.check_private(str(path))
        if not path.is_file() or (comment := export.comment_of(path)) is None:
            raise parts.damaged(str(path), "it is not a rescue.pt, or is truncated")
        name = str(comment.get("folder"))
        if parts.JOB_NAME.fullmatch(name) and parts.sets_in(str(path.parent / name)):
            return _with_folders([path.parent / name], settings, {})
        return Given(file=str(path))
    if parts.sets_in(str(path)):
        return _with_folders([path], settings, {})
    if run_finder.is_run(path):
        if jobs := _jobs_of_run(path):
            return _with_folders(jobs, settings, {})
        raise UsageError(f"the run {path.name} has no rescue: it finished, or took no snapshot")
    jobs = _jobs_in(path)
    heads = [next(iter(found.heads.values())) for found in map(archive.newest, jobs) if found]
    if len({head["run"] for head in heads}) > 1:
        raise UsageError(
            f"{str(path)!r} has the rescues of {len(jobs)} jobs; give the folder of one, such as"
            f" {str(jobs[-1])!r}, or the id of its run"
        )
    if jobs:
        return _with_folders(jobs, settings, {})
    if (path / export.FILE).is_file():
        return _at(path / export.FILE, settings)
    raise UsageError(f"there is no rescue in {str(path)!r}; give a run, or its rescue's folder")


def _with_folders(folders: list[Path], settings: Settings, jobs: dict[str, list[str]]) -> Given:
    """Adds the folders of the job's other nodes, if they share this disk."""
    for folder in folders:
        jobs.setdefault(folder.name, []).append(str(folder))
    for name, known in jobs.items():
        others = [settings.rescue / name] if settings.rescue else []
        for depth in _NODES_FOLDERS if parts.JOB_NAME.fullmatch(name) else ():
            others += settings.dir.glob(f"{depth}/{IN_RUN}/{name}")
        known += sorted({str(each.absolute()) for each in others if each.is_dir()} - set(known))
        for each in known:
            parts.check_private(each)
            archive.newest(Path(each))  # raises if a head is damaged
    return Given(jobs)
