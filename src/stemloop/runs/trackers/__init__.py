"""Copying a run's metrics to MLflow, Weights & Biases or TensorBoard."""
