"""Self-contained HTML pages. They hold no script and fetch nothing."""

from cacheoracle.report.html.diff_page import render_html, write_html

__all__ = ["render_html", "write_html"]
