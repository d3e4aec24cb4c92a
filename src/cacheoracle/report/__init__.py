"""Views of a result: terminal, JSON, HTML, JUnit."""
