"""Checks as JUnit XML, which CI servers display."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from cacheoracle.files import write_text
from cacheoracle.text import safe


@dataclass(frozen=True)
class JunitCase:
    group: str
    name: str
    seconds: float = 0.0
    problem: str | None = None  # JUnit's word: "failure", "error" or "skipped"
    message: str = ""
    output: str = ""


def write_junit(path: Path, suite_name: str, cases: Sequence[JunitCase], properties: Mapping[str, object]) -> None:
    problems = [case.problem for case in cases]
    totals = {
        "name": safe(suite_name),
        "tests": str(len(cases)),
        "failures": str(problems.count("failure")),
        "errors": str(problems.count("error")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(problems.count("skipped")))
    listed = ElementTree.SubElement(suite, "properties")
    for name, value in properties.items():
        ElementTree.SubElement(listed, "property", name=safe(name), value=safe(value))
    for case in cases:
        attributes = {"classname": safe(case.group), "name": safe(case.name), "time": f"{case.seconds:.3f}"}
        element = ElementTree.SubElement(suite, "testcase", attributes)
        if case.problem:
            detail = ElementTree.SubElement(element, case.problem, message=safe(case.message))
        else:
            detail = ElementTree.SubElement(element, "system-out")
        # XML cannot hold control characters, even escaped.
        detail.text = "\n".join(map(safe, (case.output or case.message).split("\n")))
    ElementTree.indent(root)
    write_text(path, '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n")
