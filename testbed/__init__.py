"""Shared by tests and benchmarks: random-weight models, a workflow builder and a node pack."""
