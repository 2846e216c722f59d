"""Which of the labels in a user's files are ignored or merged."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

_MERGE = re.compile(r"\s*(\d+(?:\s*,\s*\d+)*)\s*=\s*(\d+)\s*", re.ASCII)


@dataclass(frozen=True)
class LabelMapping:
    """``merged`` maps a code, as a string because it is a JSON key, to the code that replaces it."""

    ignored: list[int] = field(default_factory=list)
    merged: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ignored or self.merged)

    @staticmethod
    def parse(ignored: Iterable[int], merges: Iterable[str]) -> "LabelMapping":
        """From the values of ``--ignore-label`` and of ``--merge-labels``, such as ``"3,4,5=5"``."""
        merged: dict[str, int] = {}
        for text in merges:
            if not (match := _MERGE.fullmatch(text)):
                raise ValueError(f"--merge-labels must have the form 3,4,5=5, not '{text}'")
            for code in map(int, match[1].split(",")):
                if merged.setdefault(str(code), int(match[2])) != int(match[2]):
                    raise ValueError(
                        f"--merge-labels merges {code} into both {merged[str(code)]} and {match[2]}"
                    )
        for target in merged.values():
            if merged.get(str(target), target) != target:
                raise ValueError(
                    f"--merge-labels merges labels into {target}, and {target} into {merged[str(target)]}: "
                    "list them all before one '='"
                )
        return LabelMapping(sorted(set(ignored)), merged)

    def add_ignored(self, codes: Iterable[int]) -> "LabelMapping":
        return replace(self, ignored=sorted({*self.ignored, *codes}))

    def map_code(self, code: int) -> int:
        """-1 if ``code``, or the code that replaces it, is negative or ignored."""
        target = self.merged.get(str(code), code)
        return -1 if code < 0 or code in self.ignored or target in self.ignored else target
