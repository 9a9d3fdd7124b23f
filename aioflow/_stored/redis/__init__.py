"""Moving bytes to a server, or to a process on this host. It knows nothing of the objects."""
