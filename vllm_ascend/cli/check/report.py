"""What the self-test found, as text that is safe to publish."""

import os
import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Literal

SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
# A URL's user and query, a Hugging Face token, and an authorisation header.
SECRET_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w-]+=\S+|\bhf_\w{20,}|(?<=Bearer )\S+")


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "FAIL", "skip"]
    name: str
    detail: str = ""


@dataclass
class Report:
    facts: dict[str, str]
    findings: list[Finding]

    @property
    def failed(self) -> bool:
        return any(finding.status == "FAIL" for finding in self.findings)

    def text(self) -> str:
        width = max(map(len, self.facts)) + 2
        lines = [*(f"{name:<{width}}{value}" for name, value in self.facts.items()), ""]
        for finding in self.findings:
            lines.append(f"{finding.status:<6}{finding.name}")
            lines += textwrap.indent(finding.detail, " " * 8).splitlines()
        counts = Counter(finding.status for finding in self.findings)
        lines += ["", f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped."]
        return redact("\n".join(lines))


def redact(text: str) -> str:
    """Errors quote whatever they were given, so any line may hold a secret or a terminal code."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 8:  # Shorter ones are switches.
            text = text.replace(value, "***")
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}\b", "~", text)
    return re.sub(r"\x1b\[[\d;]*m|[\x00-\x09\x0b-\x1f\x7f]", "", SECRET_TEXT.sub("***", text))
