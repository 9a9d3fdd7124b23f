"""The file in which a pipeline records its finished elements. It is imported on first use."""
