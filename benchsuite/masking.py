"""Leaves secrets out of text. All that is stored from the user's code and settings comes through here.

A secret is known by its name, by its form, or by having been seen before. Settings are masked only when they are surely
secret, because they tell benchmarks apart. In the text of the user's code, any word that looks random is masked too.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath

LEFT_OUT = "<secret-left-out>"
# A shorter value is masked only beside its name. Elsewhere it may be an ordinary word.
MIN_KNOWN_LENGTH = 6

# These match a name whose words are in lower case, with _ between them.
_SERVICES = "api|access|secret|private|auth|license|licence|account|subscription|client|session|refresh|bearer|hf|hub"
_SURE_NAME = re.compile(
    r"pass(word|wd|phrase)|secret|credential|api_?key|authorization|cookie|(^|_)(jwt|bearer|creds|pw)(_|$)"
    rf"|({_SERVICES})_?(key|token)(_|$)|_pwd$|(db|pg|sql|smtp|mail|redis|ftp|ssh|user|admin|proxy)_?pass$"
)
_LIKELY_NAME = re.compile(r"token$|(^|_)(pat|auth|pwd)$")
# In capitals, as in the environment.
_PASS_VARIABLE = re.compile(r"(?<!FORWARD)(?<!BACKWARD)(?<!TORCH)(?<!INDUCTOR)(?<!GRAD)_PASS$")
_LIKE_A_PASSWORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[^\s_/.]{8,}|(?=.*[A-Za-z])(?=.*[!@#%^&*?])\S{8,}")
_POSSIBLE_NAME = re.compile(r"(^|_)(keys?|token|pass|sig|signature|sas|login|dsn)(_|$)|key$")
# The name of something about a secret, or of one of a vocabulary's tokens.
_OTHER_NAME = re.compile(
    r"_(file|path|dir|name|env|var|type|mode|len|length|size|ids?|sock|url)$|^(use|no|with|has|skip|require)_(?!auth_token)"
    r"|(^|_)(eos|bos|pad|unk|sep|cls|mask|class|image|special|start|end|stop|per|next|first|last|new|prompt|trigger"
    r"|placeholder|initializer|instance|blank)_token$"
)
_NO_VALUE = re.compile(r"|true|false|none|null|yes|no|on|off|[01]|\$\{?\w+\}?|\$\(.*|\{.*\}", re.IGNORECASE)
_NOT_A_TOKEN = re.compile(r".{,5}|[<\[].*[>\]]|[\d.e-]+|(/|\.\.?/|~/).*")
_RANDOM = re.compile(
    r"(?=[A-Za-z0-9]{12})[A-Za-z0-9]*?\d[A-Za-z]+\d[A-Za-z0-9]*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?=[A-Za-z0-9]{16})[A-Za-z]+\d[A-Za-z0-9]*"
)
# The secret is the group that matched.
_FORMS = re.compile(
    r"(?<=://)[^\s/:@'\"]*:([^\s/'\"]+)@|(?<=://)([\w-]{20,})@|\b(?:Bearer|Basic) +((?=\S*[\dA-Z=])[\w.~+/=-]{8,})"
    r"|(?<![\w-])(hf_(?=[A-Za-z]*\d|[A-Za-z]{30})[A-Za-z0-9]{16,}\b|(?:gh[opsur]|github_pat|npm|wandb_v1|gsk)_\w{16,}"
    r"|(?:sk|glpat|xox[abeprs]|pypi)-[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)|\b(?:wandb|mlflow|comet) login +(?:--\w+ +)*([\w-]{16,})"
    r"|\b(?:mysql|mariadb)\w*\b[^\n|;]{0,300}?[ '\"]-p([^\s'\"]+)"
    r"|\bcurl\b[^\n|;]*?[ '\"](?:-u|--user)['\",]* +['\"]?[^\s:]+:([^\s'\"]+)"
    r"|\b(?:sshpass|login\b[^\n|;]*?) -p *['\"]?([^\s'\"]+)"
)
_QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\n]){0,4096})(?P=quote)"""
# A name and its value, as in a command, a variable, a URL, JSON, YAML or Python. The value may hold another such pair.
_NAMED = re.compile(
    r"""(?<![\w-])(?:--(?P<flag>[\w.-]{1,100})(?:[ =]+|["'], *)"""
    r"""|(?P<name>[\w.-]{1,100})["']?\]?(?:: ?str)? *(?P<sign>==|[=:]) *)"""
    rf"""(?=[bfr]?{_QUOTED}|(?P<bare>[^\s"'&;,)]{{1,4096}}))"""
)
_LITERAL = re.compile(_QUOTED)
_SIGNS_IN = re.compile(r"log_?in|auth|passw|secret|credential|api_?key|bearer", re.IGNORECASE)
_LONG_WORD = re.compile(r"(?<![\w/.+-])[\w+-]{12,}={0,2}(?![\w/]|\.\w)")
_PRIVATE_FILE = re.compile(
    r"^\.|(^|[_.-])(secrets?|credentials?|creds|passwords?|(api)?keys?|private)([_.-]|$)|^(\w+_)?token(\.\w+)?$"
    r"|^id_(rsa|dsa|ecdsa|ed25519)|\.(pem|env|p12|pfx)$",
    re.IGNORECASE,
)
# Secrets from settings and the environment; and from the variables of the user's code, which never mask a setting.
_known: set[str] = set()
seen_in_code: set[str] = set()


@lru_cache(4096)
def _words_of(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def is_secret(name: str, value: str) -> bool:
    words = _words_of(name)
    if value.startswith(LEFT_OUT) or _OTHER_NAME.search(words) or _NO_VALUE.fullmatch(value):
        return False
    if _SURE_NAME.search(words):
        return True
    if _NOT_A_TOKEN.fullmatch(value):
        return False
    is_key_variable = name.endswith("_KEY") and re.fullmatch(r"(?=.*\d|.{12})[^\s_/.]+", value)
    if _LIKELY_NAME.search(words) or _PASS_VARIABLE.search(name) or is_key_variable:
        return True
    return bool(_POSSIBLE_NAME.search(words) and (_RANDOM.search(value) or _LIKE_A_PASSWORD.fullmatch(value)))


def is_private_file(path: PurePath) -> bool:
    """Whether its name says that it may hold secrets. Such a file is never copied."""
    return bool(_PRIVATE_FILE.search(path.name))


def _spans(text: str, *, bare: bool = True) -> list[tuple[int, int]]:
    """Where the secrets are, by their forms and names. In Python's source, a `bare` value is only a variable."""
    spans = [found.span(found.lastindex or 0) for found in _FORMS.finditer(text)]
    for found in _NAMED.finditer(text):
        group = "bare" if found["quoted"] is None else "quoted"
        value = found[group]
        # In a message such as "unexpected token: comma", the next word is no value.
        is_prose = group == "bare" and found["sign"] == ":" and value.isalpha() and len(value) < 12
        if (bare or group == "quoted") and not is_prose and is_secret(found["flag"] or found["name"], value):
            spans += [] if found["flag"] and value.startswith("--") else [found.span(group)]
    return [(start, end) for start, end in spans if not _NO_VALUE.fullmatch(text[start:end])]


def _without(text: str, spans: Iterable[tuple[int, int]]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], LEFT_OUT]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def secrets_among(variables: Iterable[tuple[object, object]]) -> set[str]:
    """Those that are long enough to be masked anywhere. Each variable is a name and a value."""
    found: set[str] = set()
    for name, value in variables:
        if isinstance(name, str) and isinstance(value, str) and len(value) < 10_000:
            found.update([value] if is_secret(name, value) else (value[start:end] for start, end in _spans(value)))
    return {value for value in found if len(value) >= MIN_KNOWN_LENGTH and value not in LEFT_OUT}


def remember_variables(variables: Mapping[str, object]) -> None:
    """From now on, the secrets among these values are masked wherever they appear."""
    _known.update(secrets_among(list(variables.items())))


def remember_arguments(words: Sequence[str]) -> None:
    for before, word in zip(["", *words], words, strict=False):
        name, value = _name_and_value(before, word)
        remember_variables({name: value, "": word})


def _name_and_value(before: str, word: str) -> tuple[str, str]:
    is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
    if (found := re.fullmatch(r"[+-]{0,2}([\w.-]+)=(.*)", word, re.DOTALL)) and not (
        is_value and is_secret(before, word)
    ):
        return found[1], found[2]
    # Some libraries take a setting as two words, such as MODEL.TOKEN VALUE.
    return before if is_value or re.fullmatch(r"\w+\.[\w.]+", before) else "", word


@lru_cache(1)
def _remember_environment() -> None:
    remember_variables(os.environ)


def _known_spans(text: str, *, of_code: bool = False) -> list[tuple[int, int]]:
    """A secret that is all letters may be a part of an ordinary word."""
    _remember_environment()
    values = (value for value in _known.union(seen_in_code if of_code else ()) if value in text)
    patterns = (rf"(?<![A-Za-z]){value}(?![A-Za-z])" if value.isalpha() else re.escape(value) for value in values)
    return [found.span() for pattern in patterns for found in re.finditer(pattern, text)]


def masked(text: str) -> str:
    return _without(text, [*_spans(text), *_known_spans(text)])


def masked_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: LEFT_OUT if is_secret(name, value) else masked(value) for name, value in variables.items()}


def masked_arguments(words: Sequence[str]) -> list[str]:
    pairs = (_name_and_value(before, word) for before, word in zip(["", *words], words, strict=False))
    return [
        word.removesuffix(value) + LEFT_OUT if is_secret(name, value) else masked(word)
        for word, (name, value) in zip(words, pairs, strict=True)
    ]


def _random_spans(text: str) -> list[tuple[int, int]]:
    """Names in code, such as conv2d_1x1_backward or ScaledDotProductFlashAttention0, are not random."""

    def is_random(word: str) -> bool:
        return any(len(part) >= 12 and len(re.findall(r"\d+", part)) >= 3 for part in re.split(r"[_-]", word))

    return [found.span() for found in _LONG_WORD.finditer(text) if is_random(found[0]) and found[0][:2] != "0x"]


def masked_output(text: str) -> str:
    """For what the user's code prints or raises."""
    return _without(text, [*_spans(text), *_known_spans(text, of_code=True), *_random_spans(text)])


@lru_cache(2**14)
def _source_spans(line: str) -> list[tuple[int, int]]:
    """In a line that signs in, any string may be the secret."""
    spans = _spans(line, bare=False)
    for literal in _LITERAL.finditer(line):
        (start, end), value = literal.span("quoted"), literal["quoted"]
        spans += [(start + first, start + last) for first, last in (*_spans(value), *_random_spans(value))]
        if _SIGNS_IN.search(line[:start]) and re.fullmatch(r"\S{6,}", value) and not re.fullmatch(r"[A-Z_]+", value):
            spans.append((start, end))
    return spans


def masked_source(line: str) -> str:
    """For a line of Python."""
    return _without(line, [*_source_spans(line), *_known_spans(line, of_code=True)])


def has_secret(content: str, *, is_python: bool = False) -> bool:
    """For a whole file."""
    if is_python:
        return any(masked_source(line) != line for line in content.splitlines())
    return masked(content) != content
