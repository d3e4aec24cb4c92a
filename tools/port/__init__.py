"""A port of several architectures to NumPy, with planted mistakes, that measures how well `check` names them.

It shares no code with the package, so that a mistake in one cannot confirm a mistake in the other.
"""
