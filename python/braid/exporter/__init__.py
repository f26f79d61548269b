"""Turns a PyTorch module into the folder that docs/graph-format.md describes."""
