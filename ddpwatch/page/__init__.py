"""report.html: an incident as one page that needs no network and runs no script."""

import gc
import sys
from pathlib import Path

import jinja2
from markupsafe import Markup

from ddpwatch import __version__, text
from ddpwatch.background import write_atomically
from ddpwatch.model import Incident
from ddpwatch.page import gpus, graph, stacks, timeline
from ddpwatch.page.view import IncidentView
from ddpwatch.report import console
from ddpwatch.report.incidents import incident_file

MAX_CHARACTERS = 4000  # of any one value


def _as_text(value: object) -> object:
    """Escapes control codes and bidirectional marks, which Jinja's autoescape lets through."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return text.printable(text.shorten(value, MAX_CHARACTERS))
    return "" if value is None else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ddpwatch.page"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(incident: Incident) -> str:
    view = IncidentView(incident)
    return TEMPLATES.get_template("page.html").render(
        incident=incident,
        verdict=incident.verdict,
        view=view,
        graph=graph.draw(view),
        timelines=timeline.tables(view),
        stacks=stacks.groups(view),
        gpus=gpus.cards(view),
        console=console,
        text=text,
        version=__version__,
    )


def main(folder: str) -> None:
    """Write the page of the incident in `folder`. The watchdog runs this in another process."""
    try:
        incident = incident_file.load(Path(folder, incident_file.FILE))
        gc.freeze()
        write_atomically(Path(folder, incident_file.PAGE), [render(incident).encode()])
    except OSError as error:
        sys.exit(error.strerror)
