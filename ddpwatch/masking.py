"""Masks secrets in whatever ddpwatch writes or sends."""

import re
from collections.abc import Iterable, Mapping, Sequence

from ddpwatch.text import unicode

MASK = "***"
_KEY_KINDS = "api|access|private|auth|account|wandb|secret|license|signing|encryption"
_SECRET_NAME = (
    r"[\w.-]{0,64}?(?:token(?!iz|s\b|s_|_id|_len|_type)|secret|passw(?:or)?d|passphrase|credentials?"
    rf"|(?:{_KEY_KINDS})[-_.]?key(?!s\b|word)|authorization|webhook)[\w.-]{{0,64}}"
)
_OUR_FLAGS = r"(?:ddpwatch_)?(?:notify|log[-_]to|on[-_]incident)"
# An option such as --openai-key is a secret, unless it names a field, as --text-key does.
_FIELDS = "text|label|input|output|image|target|data|column|sort|group|metric|prompt|state|cache|id"
_KEY_FLAG = rf"(?![\w-]*(?<![a-z])(?:{_FIELDS})s?[-_]key)[\w.-]{{1,64}}[-_.]key"
_SECRET_FLAG = re.compile(
    rf"--?(?:{_SECRET_NAME}|{_KEY_FLAG}|{_OUR_FLAGS}|key|auth|pass|pwd)", re.I
)
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}|\w+_(?:key|pass|pwd)", re.I)
# The value of such a variable is no secret if it is a path, or a word such as `true`.
_HARMLESS_VALUE = re.compile(r"[/~.].*|.{0,7}|[a-z]{0,11}|[A-Z]{0,11}", re.S)
_NO_TYPE = r"(?!(?:str|int|bytes|bool|None|Optional|torch|Tensor|list|dict)\b)"
_WEBHOOK = r"hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/|webhook\.office\.com/"
_SECRETS = [
    (re.compile(pattern, re.I), replacement)
    for pattern, replacement in (
        (r"(?<=://)[^/\s]{1,512}@", f"{MASK}@"),
        (r"(\bauthorization['\"]?: *['\"]?\w+ +)[^\s'\",]+", rf"\1{MASK}"),
        (r"\b(Bearer|Basic) +[\w.~+/=-]{8,}", rf"\1 {MASK}"),
        (r"([?&](?:sig|signature|key|x-amz-signature|x-goog-signature)=)[^&\s'\"]+", rf"\1{MASK}"),
        (rf"({_WEBHOOK})[^\s'\"]+", rf"\1{MASK}"),
        (rf"(\b(?:{_SECRET_NAME}|key)['\"\]]* *[=:] *[rbf]?)(['\"]).*?\2", rf"\1\2{MASK}\2"),
        (rf"(\b{_SECRET_NAME}=)[^\s&'\",)]+", rf"\1{MASK}"),
        # As in a header. In code a type follows such a colon, and after an error a sentence.
        (
            rf"(\b(?!\w*(?:error|exception|authorization):){_SECRET_NAME}: +){_NO_TYPE}[^\s'\",)]+",
            rf"\1{MASK}",
        ),
        (rf"((?<!\S)--(?:{_SECRET_NAME}|{_KEY_FLAG})(?: +|=))[^\s'\"-]\S*", rf"\1{MASK}"),
        (
            r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|glpat-)(?=[a-z_-]*\d|[a-z]{30})[\w-]{16,}",
            MASK,
        ),
        (r"(?-i:\b(?:AKIA|ASIA)[A-Z0-9]{16}\b)", MASK),
    )
]
_HINT = re.compile(
    r"token|secret|pass|cred|key|auth|hook|://|bearer|basic|hf_|sk-|gh\w_|_pat_|xox|glpat|akia|asia|sig",
    re.I,
)

_SHORTEST_SECRET = 4
# Process-wide, so that every layer masks the same secrets without holding them itself.
_known: list[re.Pattern[str]] = []


def keep_secret(secrets: Iterable[str]) -> None:
    """Masks these from now on, whatever they look like. A short one must be a whole word."""
    patterns = [
        re.escape(secret) if len(secret) >= 12 else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        for secret in sorted(secrets, key=len, reverse=True)
        if len(secret) >= _SHORTEST_SECRET
    ]
    _known[:] = [re.compile("|".join(patterns))] if patterns else []


def secrets_in(environment: Mapping[str, str]) -> set[str]:
    """Returns the values of the variables whose names say that they are secret."""
    named = (value for name, value in environment.items() if _SECRET_VARIABLE.fullmatch(name))
    return {value for value in named if not _HARMLESS_VALUE.fullmatch(value)}


def conceal(text: str) -> str:
    """Mask only the secrets that ddpwatch was given."""
    for pattern in _known:
        text = pattern.sub(MASK, text)
    return text


def redact(text: str) -> str:
    """Mask the secrets that ddpwatch was given, and whatever else looks like one."""
    text = conceal(text)
    if _HINT.search(text):
        for pattern, replacement in _SECRETS:
            text = pattern.sub(replacement, text)
    return text


def redact_command(words: Sequence[str]) -> tuple[str, ...]:
    result = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if _SECRET_FLAG.fullmatch(before) and not word.startswith("--"):
            result.append(MASK)
        elif equals and _SECRET_FLAG.fullmatch("-" + name.lstrip("-+")):
            result.append(f"{unicode(name)}={MASK}")
        else:
            result.append(redact(unicode(word)))
    return tuple(result)
