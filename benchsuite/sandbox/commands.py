"""Rewrites the paths in a command for another program, so that the usual commands on files work on the overlay.

The kernel refuses the writes of a command that is not understood here.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from benchsuite.sandbox.overlay import Overlay

# These write only to their operands.
_MOVERS = ("mkdir", "rm", "rmdir", "mv", "cp")
_WRITERS = ("touch", "tee")
# These write only to their standard output.
_PRINTERS = ("echo", "printf", "cat", "ls", "true", "date", "wc", "head", "tail")
# For a path that leads through a file or a loop of links. The program fails, as it would have.
_IMPOSSIBLE = f"{os.devnull}/not-a-folder"
_SHELLS = ("sh", "bash", "dash")
_SIMPLE_OPTION = re.compile(r"-[aAfinpPrRvuT]*|--(force|recursive|parents|verbose|append|)")
_TOKEN = re.compile(r"""\s*(?:(&&|\|\||[;|\n])|(\d?>&\d)|(\d?>>?|<)|((?:[^\s'"&;|<>()\\]|\\.|'[^']*'|"[^"]*")+))""")
_PATTERN = re.compile(r"(.*/)?([^/'\"\\]*[*?\[][^/'\"\\]*)")


class Command:
    """`is_understood` stays true if the rewritten command can write only to the overlay and to allowed paths."""

    def __init__(self, overlay: Overlay, folder: str) -> None:
        self.is_understood = True
        self._overlay, self._folder = overlay, folder
        self._has_moved = False

    def arguments(self, words: list[str]) -> list[str]:
        if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and words[1] == "-c":
            return [*words[:2], self.line(words[2]), *words[3:]]
        return [words[0], *self._options(words), *(self._operand(words, at) for at in range(1, len(words)))]

    def line(self, text: str) -> str:
        """A line for the shell."""
        tokens = list(_TOKEN.finditer(text := text.strip()))
        is_whole = sum(len(token[0]) for token in tokens) == len(text)
        if not is_whole or re.search(r"[$`#{]|<<|\s\n|(^|[;&|\s])(cd|pushd)\s", text):
            self.is_understood = False
            return _without_truncating_null(text)
        parts: list[str] = []
        start = 0
        for end, token in enumerate([*tokens, None]):
            if token is None or token[1]:
                parts += [*self._simple_command(tokens[start:end]), *([token[1]] if token else [])]
                start = end + 1
        return _without_truncating_null(" ".join(parts))

    def _simple_command(self, tokens: list[re.Match[str]]) -> Iterator[str]:
        raw, redirections = [], []
        for at, token in enumerate(tokens):
            if not token[4]:
                redirections.append(token[0].strip())
            elif at and (sign := tokens[at - 1][3]):
                path = self._path(_value_of(token[4]))
                place = self._to_read(path) if sign == "<" else self._to_write(path, keep=">>" in sign)
                redirections.append(shlex.quote(place or path))
            else:
                raw.append(token[4])
        words = list(map(_value_of, raw))
        if words:
            yield from (raw[0], *self._options(words))
        for at in range(1, len(words)):
            if (pattern := _PATTERN.fullmatch(raw[at])) and not re.search(r"[*?\[]", pattern[1] or ""):
                yield self._pattern(words, pattern)
            elif re.search(r"[*?\[]", raw[at]):
                self.is_understood &= os.path.basename(words[0]) in _PRINTERS
                yield raw[at]
            else:
                yield raw[at] if (new := self._operand(words, at)) == words[at] else shlex.quote(new)
        yield from redirections

    def _options(self, words: list[str]) -> list[str]:
        program = os.path.basename(words[0])
        is_simple = all(_SIMPLE_OPTION.fullmatch(word) for word in words[1:] if word.startswith("-"))
        # After a move, a later path could lead through a stub to one of the user's files.
        if self._has_moved or not (program in _PRINTERS or (program in (*_MOVERS, *_WRITERS) and is_simple)):
            self.is_understood = False
        self._has_moved |= program in ("mv", "cp")
        return ["--remove-destination"] if program == "cp" else []

    def _path(self, word: str) -> str:
        return os.path.join(self._folder, word)

    def _to_read(self, path: str) -> str | None:
        """None unless the script has written or moved it."""
        with suppress(OSError):
            node = self._overlay.find(path)
            if node.mode and node.location != (node.path or "/"):
                return node.location
        return None

    def _to_write(self, path: str, *, keep: bool) -> str:
        try:
            return self._overlay.to_write(path, keep=keep)
        except FileNotFoundError:  # An earlier part of the line may make its folder.
            return self._for_program(path)
        except OSError:
            return _IMPOSSIBLE

    def _for_program(self, path: str) -> str:
        try:
            return self._overlay.for_program(path)
        except OSError:
            return _IMPOSSIBLE

    def _pattern(self, words: list[str], pattern: re.Match[str]) -> str:
        program, folder = os.path.basename(words[0]), self._path(_value_of(pattern[1] or "./"))
        if program not in _MOVERS:
            self.is_understood &= program in _PRINTERS
            with suppress(OSError):
                if place := self._overlay.to_list(folder):
                    return f"{shlex.quote(place)}/{pattern[2]}"
            return pattern[0]
        self._check_move(words, folder)
        return f"{shlex.quote(self._for_program(folder))}/{pattern[2]}"

    def _check_move(self, words: list[str], source: str) -> None:
        if os.path.basename(words[0]) == "mv":
            with suppress(OSError):
                self._overlay.check_move(self._overlay.find(source), self._overlay.find(self._path(words[-1])))

    def _operand(self, words: list[str], at: int) -> str:
        program, word = os.path.basename(words[0]), words[at]
        path, is_last = self._path(word), at == len(words) - 1
        if not word or word.startswith("-") or program in ("echo", "printf"):
            return word
        if _is_extracted_to(words, at):
            return self._for_program(f"{path}/")
        if program in _WRITERS:
            return self._to_write(path, keep=True)
        if program not in _MOVERS or (program == "cp" and not is_last and not os.path.isdir(path)):
            return self._to_read(path) or word
        if program == "mkdir" and os.path.isdir(path):
            return self._overlay.to_write(path)
        if not is_last:
            self._check_move(words, path)
        is_target = is_last and program in ("cp", "mv") and os.path.isdir(path)
        place = self._for_program(path + "/" * is_target)
        return place + "/." if word.endswith("/.") else place + "/" * word.endswith("/")


def _is_extracted_to(words: list[str], at: int) -> bool:
    """tar and unzip remove a file before they write it, so they replace a stub and do not follow it."""
    program, flag = os.path.basename(words[0]), words[at - 1]
    extracts = any(re.fullmatch(r"-?[a-zA-Z]*x[a-zA-Z]*|--extract", word) for word in words[1:at][:3])
    return (program, flag) == ("unzip", "-d") or (program == "tar" and flag in ("-C", "--directory") and extracts)


def _value_of(word: str) -> str:
    value = shlex.split(word)[0]
    return os.path.expanduser(value) if word.startswith("~") else value


def _without_truncating_null(line: str) -> str:
    """`kernel.refuse_writes` would refuse the usual way to open /dev/null."""
    return re.sub(r"(?:(?<=\s)(\d)|(?<![&<>]))>>?\s*/dev/null\b", lambda found: f" {found[1] or 1}<>/dev/null", line)
