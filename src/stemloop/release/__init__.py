"""Promoting, rolling back and exporting a trained model."""
