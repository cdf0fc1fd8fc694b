"""The stages behind the package's public functions. Only this layer picks a backend."""
