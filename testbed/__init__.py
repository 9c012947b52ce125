"""What the tests and the benchmarks both stand on: random-weight models, a workflow builder and a node pack."""
