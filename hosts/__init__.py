"""Adapters between the engine and the programs that own the models."""
