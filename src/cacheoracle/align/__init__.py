"""Two dumps in, pairs out: names, stacks, axes and representation, each settled once and in that order."""
