"""A plugin for `make test-lowest`: a test or a file that imports ExecuTorch is skipped.

ExecuTorch cannot be installed beside the lowest numpy. Its quantiser, torchao, comes with it.
The tests of the `onnx` extra are skipped likewise.
"""

import re

import pytest

_ABSENT = re.compile(
    r"No (?:module named '|package metadata was found for )(executorch|torchao|onnx\w*)\b"
)


def _skip_if_absent(report):
    if report.failed and (absent := _ABSENT.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: {absent[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_absent((yield))
