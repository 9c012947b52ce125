"""Devices, layouts, and the collectives among ranks."""
