import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch import masking, settings, text
from ddpwatch.model import members_of
from ddpwatch.probe.recorder.reader import spans
from ddpwatch.probe.stacks import secret_values


@pytest.mark.parametrize(
    "secret",
    [
        "https://ann:hunter2@host/path",
        'login(token="hunter2")',
        "wandb.login(key='hunter2')",
        '{"api_key": "hunter2"}',
        'os.environ["HF_TOKEN"] = "hunter2"',
        "GET /x?password=hunter2&y=1",
        "Authorization: Bearer hunter2hunter2",
        "failed: upload --api-key hunter2",
        "can't log in with password: hunter2",
        "sent X-Api-Key: hunter2 and got 401",
        "Authorization: Token hunter2",
        "{'Authorization': 'Token hunter2'}",
        "python eval.py --openai-key hunter2 --comet_key=hunter2",
        "bad credentials hf_hunter2hunter2hunter2",
    ],
)
def test_secrets_are_masked(secret):
    assert "hunter2" not in masking.redact(secret)


@pytest.mark.parametrize(
    "plain",
    [
        "tokenizer = load('gpt2')",
        "max_tokens=512",
        "pad_token_id=0",
        "key = k @ q",
        "def login(token: str, secret: None):",
        "InvalidTokenError: it has expired",
        "prepare.py --text-key body",
    ],
)
def test_ordinary_code_is_not(plain):
    assert masking.redact(plain) == plain


def test_command_lines():
    words = [
        "train.py",
        "--hf-token",
        "a",
        "--wandb_api_key=b",
        "db.password=c",
        "--tokenizer",
        "gpt2",
    ]
    assert masking.redact_command(words) == (
        "train.py",
        "--hf-token",
        "***",
        "--wandb_api_key=***",
        "db.password=***",
        "--tokenizer",
        "gpt2",
    )


def test_a_key_in_a_command_is_masked_unless_it_names_a_field():
    words = ["--openai-key", "a", "--comet_key=b", "--label_key=c", "--sort-key", "d"]
    assert masking.redact_command(words) == ("--openai-key", "***", "--comet_key=***", *words[3:])


def test_the_values_of_secret_variables_are_found():
    secret = {
        "HF_TOKEN": "hunter2hunter2",
        "COMET_KEY": "Zx81-abcd",
        "DB_PASSWORD": "correct horse",
    }
    plain = {"HF_TOKEN_PATH": "/home/token", "TOKENIZERS_PARALLELISM": "false", "USER": "hunter2x"}
    assert masking.secrets_in(secret | plain) == set(secret.values())


@given(st.binary())
def test_any_bytes_become_one_harmless_line(data):
    shown = text.printable(data.decode(errors="surrogateescape"))
    assert len(shown.splitlines()) <= 1
    assert b"\x1b" not in shown.encode()


def test_ranges():
    assert text.ranges([7, 0, 2, 3, 5, 6]) == "0, 2, 3, 5-7"
    assert text.ranges(range(0, 100, 2), most=2) == "0, 2 and 48 more"


@given(st.lists(st.integers(0, 40), unique=True))
def test_spans_keep_members_and_their_order(members):
    assert members_of(spans(members)) == members


def test_a_large_group_is_one_span():
    assert spans(range(3, 16384, 8)) == [[3, 16380, 8]]


def test_our_own_options_are_masked_in_a_command_line():
    words = ["--notify", "https://a/b", "--log_to=tcp://c:1", "--on-incident", "d e", "--dir", "f"]
    assert " ".join(masking.redact_command([*words, "DDPWATCH_NOTIFY=https://g/h"])) == (
        "--notify *** --log_to=*** --on-incident *** --dir f DDPWATCH_NOTIFY=***"
    )


def test_secrets_that_we_were_given_are_masked_whatever_they_look_like(monkeypatch):
    monkeypatch.setattr(masking, "_known", [])
    environ = {
        "DDPWATCH_TOKEN": "rain",
        "DDPWATCH_NOTIFY": "https://ann:p%40ssw@chat/in/a1b2c3d4e5f6g7?room=training",
    }
    masking.keep_secret(settings.load({}, environ).secrets)
    assert (
        masking.redact("rain in training: ann sent p@ssw to a1b2c3d4e5f6g7")
        == "*** in training: ann sent *** to ***"
    )


def test_the_probe_and_the_watchdog_take_the_same_variables_for_secret():
    assert masking._SECRET_VARIABLE.pattern == secret_values.SECRET_VARIABLE
    assert masking._HARMLESS_VALUE.pattern == secret_values.HARMLESS_VALUE
