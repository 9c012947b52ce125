"""Decides what a run does: presets, precedence and the layout."""
