"""Chooses a kernel: a forced back end, then a measured table, then a heuristic."""
