"""How batches are made and taken apart, for `Batcher` and for a pipeline alike."""
