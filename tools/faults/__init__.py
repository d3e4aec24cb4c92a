"""A seeded generator of engines, correct and faulty, that measures how well `diff` names causes.

Its forward pass is that of tools/port. It shares no arithmetic with the package, so that a mistake in one cannot
confirm a mistake in the other.
"""
