"""Errors, notices, stored files and small mathematics that every other package may use."""
