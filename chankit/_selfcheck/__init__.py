"""The checks of `python -m chankit.gpu`. They run pipelines, so they lie above `gpu`."""
