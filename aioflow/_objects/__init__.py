"""Each primitive's settings, public methods and blocking twin, over a protocol for its storage."""
