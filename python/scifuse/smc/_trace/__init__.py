"""Turns a user's model into C++: its methods run once on symbolic values, which record a graph."""

# These two fill the tables through which NumPy's calls reach the graph.
from scifuse.smc._trace import functions, ufuncs  # noqa: F401
