"""Finds other packs' code in a model, and reads, watches and restores the state that it keeps."""
