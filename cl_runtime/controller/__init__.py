"""The controller: plans training rounds, executes them and commits their results."""
