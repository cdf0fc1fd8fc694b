"""Read-only views of run folders: the live dashboard and the static report."""
