"""What a run stores: its folder, health checks, experiment trackers and the model registry."""
