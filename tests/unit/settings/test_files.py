"""ddpwatch.toml: where it is found, how it is read, and when it is trusted."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch import cli, masking
from ddpwatch.model import UsageError
from ddpwatch.settings import OPTIONS, Settings, files, load, permissions, sources, toml_text
from tests.support.harness import ROOT

HOOK = "https://ann:hunter2@chat.example/in/hunter2"
CLEAN = f"""\
# Our lab's
hang_timeout = "1h30m"
warm_restart = true
max_restarts = 3
log_to = ["tcp://a:1", "syslog+udp://b"]
restart_args = ["--resume", "last one"]
notify = "{HOOK}"
"""
EXPECTED = Settings(
    hang_timeout_s=5400,
    warm_restart=True,
    max_restarts=3,
    log_to=("tcp://a:1", "syslog+udp://b"),
    restart_args=("--resume", "last one"),
    notify=HOOK,
)
GUARDED = """\
on_incident = "true"
restart_args = "-x"
notify = "http://a/"
log_to = "tcp://a:1"
metrics = ":9400"
store = "a:1"
rescue = "r"
token = "t"
dir = "/tmp/$HOME"
max_restarts = 3
"""


@pytest.fixture(autouse=True)
def _own_settings_only(tmp_path, monkeypatch):
    """In place of the usual fixture: the search is real, and finds only this test's files."""
    umask = os.umask(0o022)
    (tmp_path / "project/below").mkdir(parents=True)
    (tmp_path / "ddpwatch.toml").touch()  # the search goes no higher
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(files, "MACHINE_FOLDER", tmp_path / "etc")
    monkeypatch.setattr(masking, "_known", [])
    for name in [n for n in os.environ if n.startswith(("DDPWATCH_", "XDG_", "PET_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield
    os.umask(umask)


def save(content, path="ddpwatch.toml"):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def loaded(given=None, **variables):
    return load(given or {}, {**os.environ, **variables})


def refusal():
    with pytest.raises(UsageError) as caught:
        loaded()
    assert str(caught.value).startswith(f"{Path.cwd()}/ddpwatch.toml: ")
    assert "hunter2" not in str(caught.value)
    return masking.redact(str(caught.value))  # as it is printed


@pytest.mark.parametrize("folder", ["", "ddpwatch"])
def test_the_nearest_source_wins_and_config_names_it(tmp_path, folder, monkeypatch, capsys):
    keys = ["hang_timeout", "max_stall", "rescue_every", "max_restarts", "name"]
    places = [".", tmp_path / "home/.config" / folder, tmp_path / "etc" / folder]
    paths = [
        save("".join(f"{key} = {count}\n" for key in keys[:count]), f"{place}/ddpwatch.toml")
        for count, place in enumerate(places, 3)
    ]
    monkeypatch.chdir("below")
    monkeypatch.setenv("DDPWATCH_HANG_TIMEOUT", "2")
    monkeypatch.setenv("DDPWATCH_MAX_STALL", "2")
    assert cli.dispatch(["config", "--json", "--hang-timeout=1"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [shown[key]["value"] for key in keys] == [1, 2, 3, 4, "5"]
    origins = ["--hang-timeout", "DDPWATCH_MAX_STALL", *map(str, paths)]
    assert [shown[key]["source"] for key in keys] == origins
    assert shown["on_hang"] == {"value": "restart", "source": "default"}
    assert shown.keys() == {"token", *(option.key for option in OPTIONS)}


def test_a_variable_chooses_one_file_or_none(tmp_path):
    save("max_restarts = 1\nname = 'project'")
    other = save("max_restarts = 2", tmp_path / "other.toml")
    assert loaded(DDPWATCH_CONFIG=str(other)) == Settings(max_restarts=2)
    assert loaded(DDPWATCH_CONFIG="off") == Settings()
    with pytest.raises(UsageError, match=r"missing\.toml: it can't be read"):
        loaded(DDPWATCH_CONFIG="missing.toml")


def test_a_file_as_people_save_it():
    def changed(old, new):
        assert old in CLEAN
        return CLEAN.replace(old, new)

    for content in [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        changed("lab's", "équipe").encode("cp1252"),
        *(changed("\n", end) for end in ("\r\n", "\r")),
        *(f"{table}\n{CLEAN}" for table in ("[ddpwatch]", "[tool.ddpwatch]")),
        *(changed("hang_timeout", k) for k in ("hang-timeout", "--hang-timeout", "HANG_TIMEOUT")),
        *(changed('"1h30m"', t) for t in ("5400", "5_400.0", '"90 min"', "01:30:00")),
        *(changed("true", on) for on in ('"on"', "1", '"True"')),
        changed("= 3", '= "3"'),
        changed('["tcp://a:1", "syslog+udp://b"]', '"tcp://a:1, syslog+udp://b"'),
        changed('["--resume", "last one"]', "\"--resume 'last one'\""),
    ]:
        save(content)
        assert loaded() == EXPECTED, content


def test_a_mistake_is_named_with_its_fix():
    for content, said in {
        "\nhang_timeout = 10min # long": r'line 2, .*write option = "value"',
        "hang_timeout: 2 hours": r'line 1, .*write option = "value"',
        CLEAN.encode("utf-16"): "save the file as UTF-8",
        "hang_timeout = 01:30": "line 1, |1h30m or 1m30s",
        "hang_timeout = 'soon'": "hang_timeout: 'soon' is not a duration",
        "hang_timout = 5": "unknown key 'hang_timout'; did you mean hang_timeout",
        "[tool.ddpwatch]\nrestarts = 5": "did you mean max_restarts",
        "zzz = 5": "the keys are the options",
        "warm_restart = on": r"line 1, .*straight quotes",
        "check_weights = off": r"line 1, .*straight quotes",
        "on_hang = true": r'write on_hang = "restart\|kill\|report"',
        "on_hang = \u201ckill\u201d": r"line 1, .*straight quotes",
        "on_hang\u00a0= 'kill'": r"line 1, .*straight quotes",
        f"notify = {HOOK}": r"line 1, .*straight quotes",
        f'notify = "{HOOK}': "straight quotes",
        f"notify = ['{HOOK}']": "can't be a list",
        HOOK: 'write option = "value"',
        "name = 'a'\nname = 'b'": "Cannot overwrite a value",
        "max-stall = 1\nmax_stall = 2": "max_stall is set twice",
        "[settings]\nname = 'a'": r"\[settings\] is not a known table",
        "; a comment": r"line 1, .*straight quotes",
        r'dir = "a\qb"': "Unescaped",
        r'dir = "a\u0000"': "not text",
        "dir = 'é'".encode("cp1252"): "save the file as UTF-8",
        "dir = '$NOWHERE/runs'": r"\$NOWHERE is not set",
        "name = " + "[" * 5000: "nested too deeply",
        "#" * (files.MAX_BYTES + 1): "over 64 KiB",
    }.items():
        save(content)
        assert re.search(said, refusal()), content


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*"=[]{}\"'.,\n #\\1", "name", "log_to", "tool", "true"])))
def test_any_text_is_read_or_refused(pieces):
    try:
        assert toml_text.parse("".join(pieces).encode()).keys() <= {"name", "log_to"}
    except ValueError as error:
        assert "; " in str(error) or "must" in str(error)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (os.mkdir, "it is a folder"),
        (os.mkfifo, "it is a pipe"),
        (lambda path: os.symlink("gone", path), "can't be read"),
    ],
)
def test_something_else_in_its_place(make, said):
    make("ddpwatch.toml")
    assert said in refusal()


def test_paths_start_at_the_projects_file_and_not_at_the_users(tmp_path, monkeypatch):
    project = save("dir = 'runs'\non_incident = './tell.sh now'").parent
    save("rescue = 'saved/$USER'", tmp_path / "xdg/ddpwatch.toml")
    monkeypatch.chdir("below")
    found = loaded(XDG_CONFIG_HOME=str(tmp_path / "xdg"), USER="ann")
    assert (found.dir, found.rescue) == (project / "runs", Path("saved/ann"))
    assert found.on_incident == f"{project}/tell.sh now"
    save("dir = '~/runs'")
    assert loaded().dir == tmp_path / "home/runs"


def test_whatever_a_file_turns_on_can_be_turned_off(tmp_path):
    lab = GUARDED.replace(
        'token = "t"\ndir = "/tmp/$HOME"', "hang_timeout = 5\npass_exit_code = true"
    )
    save(lab, tmp_path / "etc/ddpwatch.toml")
    on = [option for option in OPTIONS if getattr(loaded(), option.field) != option.default]
    assert len(on) == lab.count("=")
    assert loaded({option.flag: "off" for option in on}) == Settings()
    assert loaded(**{option.variable: "None" for option in on}) == Settings()
    for off in ("false", '""', '"off"'):
        save("".join(f"{option.key} = {off}\n" for option in on))
        assert loaded() == Settings()
    save("rescue_every = 'never'\ncheck_weights = false\nlog_to = []")
    found = loaded()
    assert (found.rescue_every_s, found.check_weights, found.log_to) == (0, "off", ())


def test_a_labs_restart_settings_do_not_stop_a_sidecar():
    save(CLEAN)
    found = load({}, os.environ, cli.COMMANDS["sidecar"].unused)
    assert (found.warm_restart, found.restart_args, found.hang_timeout_s) == (False, (), 5400)


def untrusted(found):
    """The warning, if only the harmless setting was taken."""
    assert found == Settings(max_restarts=3)
    (warning,) = found.warnings
    assert all(key in warning for key in re.findall(r"^\w+", GUARDED, re.M)[:-1])
    return warning


@pytest.mark.parametrize("exposed", ["project/ddpwatch.toml", "project", "."])
def test_a_file_that_others_can_write_or_replace_runs_and_sends_nothing(tmp_path, exposed):
    save(GUARDED)
    assert (loaded().on_incident, loaded().warnings) == ("true", ())
    (path := tmp_path / exposed).chmod(0o757)
    assert f"run `chmod go-w {path}`" in untrusted(loaded())
    if path.is_dir():
        path.chmod(0o1777)
        assert loaded().on_incident == "true"


def test_a_link_is_followed_and_a_trusted_file_fills_in(tmp_path):
    os.symlink(save(GUARDED, tmp_path / "shared/lab.toml"), "ddpwatch.toml")
    assert loaded().notify == "http://a/"
    (tmp_path / "shared").chmod(0o777)
    assert "shared" in untrusted(loaded())
    save("notify = 'http://mine/'", tmp_path / "etc/ddpwatch.toml")
    assert loaded().notify == "http://mine/"


@pytest.mark.parametrize(
    ("gid", "name", "members", "trusted"),
    [
        (9, "ann", [], True),
        (9, "ann", ["bob"], False),
        (9, "lab", [], False),
        (0, "ann", [], False),
    ],
)
def test_a_group_may_write_only_if_it_is_the_owner_alone(gid, name, members, trusted, monkeypatch):
    group = SimpleNamespace(gr_gid=gid, gr_name=name, gr_mem=members)
    monkeypatch.setattr(permissions.grp, "getgrgid", lambda _: group)
    monkeypatch.setattr(permissions.pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ann"))
    save(GUARDED).chmod(0o664)
    assert bool(loaded().on_incident) == trusted


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file(tmp_path, monkeypatch):
    os.chown(path := save(GUARDED), 4321, 4321)
    assert "belongs to another user" in untrusted(loaded())
    path.parent.chmod(0o1777)
    monkeypatch.chdir("below")
    assert path not in loaded().files


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_config_masks_secrets(flags, capsys):
    save(
        f"notify = '{HOOK}'\nlog_to = 'otlp+http://a/?k=hunter2'\ntoken = 'hunter2-too'\n"
        "on_incident = 'curl -u hunter2'\nrestart_args = '--resume --api-key hunter2'"
    )
    assert cli.dispatch(["config", *flags]) == 0
    shown = capsys.readouterr().out
    assert "hunter2" not in shown
    for kept in ("https://chat.example:443/***", "otlp+http://a:4318", "curl ***", "--resume"):
        assert kept in shown


def test_a_misspelt_variable_only_warns(monkeypatch, capsys):
    monkeypatch.setenv("DDPWATCH_NOTFY", HOOK)
    assert cli.dispatch(["config"]) == 0
    assert capsys.readouterr().err == (
        "ddpwatch: warning: ignoring the unknown variable DDPWATCH_NOTFY;"
        " did you mean DDPWATCH_NOTIFY?\n"
    )
    assert "mean DDPWATCH_DIR?" in loaded(ddpwatch_dir="x").warnings[1]


def test_no_variable_of_ours_or_of_kubernetes_is_warned_of():
    source = "".join(path.read_text() for path in (ROOT / "ddpwatch").rglob("*.py"))
    names = set(re.findall(r"\bDDPWATCH_[A-Z][A-Z_]*", source))
    assert "DDPWATCH_HELPER" in names
    assert names - sources.VARIABLES == set()
    service = ["SERVICE_HOST", "SERVICE_PORT_METRICS", "PORT", "PORT_9400_TCP_ADDR"]
    theirs = {f"DDPWATCH_{name}": "1" for name in service}
    assert loaded(**theirs, DDPWATCH_JOB="x", DDPWATCH_EMPTY="").warnings == ()


def test_a_deleted_working_directory_has_no_file():
    os.chdir("below")
    os.rmdir(os.getcwd())
    assert loaded() == Settings()
