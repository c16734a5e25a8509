"""A report as HTML, with no script and no other file."""

from rewrite_engine.report.page.sections import report_fragment, report_page

__all__ = ["report_fragment", "report_page"]
