"""Checks Braid on a machine's GPUs. docs/gpus.md says what each part does."""
