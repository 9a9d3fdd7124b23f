"""The Redis back end. Nothing outside this package imports it but `connect`."""
