import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch import settings, urls
from ddpwatch.model import UsageError


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--log-to", "hunter2", "must start with tcp://, syslog"),
        ("--log-to", "ftp://ann:hunter2@host:1", "must start with"),
        ("--log-to", "tcp://ann:hunter2@host", "needs a port"),
        ("--log-to", "tcp://host:0?x=hunter2", "needs a port"),
        ("--log-to", "syslog+udp://host:99999/hunter2", "needs a port"),
        ("--log-to", "otlp+https://ann:hunter2/x@host", "percent-encode"),
        ("--log-to", "tcp://hunter2@:514", "no valid host"),
        ("--log-to", "tcp://[hunter2:514", "no valid host"),
        ("--log-to", "tcp://a..hunter2:514", "no valid host"),
        ("--log-to", "tcp://host:1 hunter2", r"\(URL 2 of 2\)"),
        ("--log-to", " , ", "empty"),
        ("--notify", "hooks.slack.com/services/hunter2", "must start with https:// or http://"),
        ("--notify", "file:///hunter2", "must start with"),
        ("--notify", "https:///hunter2", "no valid host"),
        ("--notify", "https://host/hunter2\r\nX: y", "control character"),
        ("--on-incident", "upload 'hunter2", "left open"),
        ("--on-incident", "tar c hunter2 | gzip", "no shell"),
        ("--on-incident", "upload hunter2 2>&1", "no shell"),
        ("--on-incident", "cd hunter2; upload", "no shell"),
    ],
)
def test_a_bad_value_is_explained_and_not_repeated(flag, value, said):
    with pytest.raises(UsageError, match=f"{flag}: .*{said}") as caught:
        settings.load({flag: value}, {})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "command", ["sh -c 'a | b > c; d' sh", r"find . -exec ls {} \; -newer", 'say "a && b" x=>y']
)
def test_quoted_operators_are_only_arguments(command):
    assert settings.load({"--on-incident": command}, {}).on_incident == command


def test_lists_of_collectors():
    variable = "tcp://a:1,syslog+udp://b, otlp+http://c/x?y=1,2 tcp://a:1,"
    assert settings.load({}, {"DDPWATCH_LOG_TO": variable}).log_to == (
        "tcp://a:1",
        "syslog+udp://b",
        "otlp+http://c/x?y=1,2",
    )


@pytest.mark.parametrize(
    ("given", "shown", "endpoint"),
    [
        ("otlp+http://a_b", "otlp+http://a_b:4318", "http://a_b:4318/v1/logs"),
        ("OTLP+HTTPS://u:p@B/", "otlp+https://b:443", "https://b/v1/logs"),
        ("otlp+http://[::1]:9/é?k=v", "otlp+http://[::1]:9", "http://[::1]:9/%C3%A9?k=v"),
    ],
)
def test_defaults(given, shown, endpoint):
    url = urls.parse(given, urls.COLLECTORS)
    assert (str(url), url.endpoint("/v1/logs")) == (shown, endpoint)


@given(st.text("ab1:/@?#[]%. é\n", max_size=12), st.text("ab1:/@?#[]%.", max_size=6))
def test_any_url_is_refused_or_shown_without_its_secret(start, end):
    try:
        url = urls.parse(f"https://{start}/?hunter2{end}", urls.WEBHOOKS)
    except ValueError as error:
        assert "hunter2" not in str(error)
    else:
        assert "hunter2" not in f"{url} {url!r}"
        assert url.endpoint().isascii()
