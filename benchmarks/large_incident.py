"""What an incident of 16,384 ranks costs to save, to draw and to explain, in CPU seconds."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from ddpwatch.report.incidents.archive import Archive
from tests.support.incidents import enlarged


def cpu_s(*arguments: object) -> float:
    before = sum(os.times()[2:4])
    subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return sum(os.times()[2:4]) - before


for title, name in (("deadlock", "gloo_uneven_batches"), ("loader hang", "gloo_loader")):
    incident = enlarged(name, 16384, 617)
    with tempfile.TemporaryDirectory() as run:
        folder, began = Path(run, Archive.name(1)), time.process_time()
        Archive(Path(run)).save(1, incident)
        saving = time.process_time() - began
        drawing = cpu_s("-c", f"from ddpwatch.page import main; main({str(folder)!r})")
        explaining = cpu_s("-m", "ddpwatch", "explain", folder)
        data, page = ((folder / file).stat().st_size for file in ("incident.json", "report.html"))
    print(
        f"| {title} | {data / 1e6:.0f} MB | {saving:.1f} | {page / 1e3:.0f} kB | {drawing:.1f}"
        f" | {explaining:.1f} |"
    )
