"""Encoding and decoding on ranks."""
