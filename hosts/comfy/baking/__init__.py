"""Bake Model: folds LoRAs into a model's weights, and stores its blocks in int8."""
