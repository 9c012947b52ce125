"""The protocols for hosts and optimizations, and the executors that call the model."""
