"""`Pipeline`: a source, steps and a consumer, with a bounded window after each."""
