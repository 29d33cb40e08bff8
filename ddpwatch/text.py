"""Wording that every layer shares, and the masking of secrets."""

import re
from collections.abc import Iterable, Mapping, Sequence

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
# C0 and C1 controls, and the marks that reorder text.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_SHORTEST_SECRET = 4
# Process-wide, so that every layer masks the same secrets without holding them itself.
_known: list[re.Pattern[str]] = []


def keep_secret(secrets: Iterable[str]) -> None:
    """From now on, mask these whatever they look like. A short one must be a whole word."""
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


def unicode(text: str) -> str:
    """Text from the operating system, with bytes that were not UTF-8 spelled out."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Escapes control characters, so that the text is one line and safe to print on a terminal."""
    return _CONTROL.sub(lambda m: m[0].encode("unicode_escape").decode(), unicode(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """`0, 2, 5-9`, cut short after `most` parts."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [part for run in runs for part in ([run] if len(run) > 2 else [[n] for n in run])]
    shown = ", ".join(f"{p[0]}-{p[-1]}" if len(p) > 1 else str(p[0]) for p in parts[:most])
    rest = sum(map(len, parts[most:]))
    return f"{shown} and {rest} more" if rest else shown


def name_ranks(numbers: Iterable[int], most: int = 8) -> str:
    found = set(numbers)
    return f"{'rank' if len(found) == 1 else 'ranks'} {ranges(found, most)}"


def name_nodes(hosts: Mapping[int, str], most: int = 3) -> str:
    names = [f"node {index} ({shorten(host, 64)})" for index, host in sorted(hosts.items())[:most]]
    rest = len(hosts) - len(names)
    return ", ".join(names) + (f" and {count(rest, 'more node')}" if rest else "")


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "sh")) else "s")
    return f"{number} {noun if number == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
