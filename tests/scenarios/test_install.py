"""The built wheel works outside the checkout."""

import sys
import zipfile

from tests.support.harness import ROOT
from tests.support.jobs import marked


def test_the_wheel_has_all_that_a_run_needs(launch):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir=dist", ROOT]
    launch.command(*build).finish(0)
    (wheel,) = launch.folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(launch.folder / "site")
    script = (
        "import ddpwatch, time\nprint(ddpwatch.__file__, flush=True)\ntime.sleep(999)  # here\n"
    )
    run = launch.run(script, "--hang-timeout=1", env={"PYTHONPATH": launch.folder / "site"})
    assert marked(run.finish(124).verdict)
    assert run.stdout.startswith(str(launch.folder / "site"))
    assert run.incident_paths()[0].with_name("report.html").exists()
