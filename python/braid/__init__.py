"""Train a PyTorch module with Braid's engine."""

__version__ = "0.1.0"
