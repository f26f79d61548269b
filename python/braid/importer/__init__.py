"""`python -m braid import`: turns a transformers model into a folder for `model.from`."""
