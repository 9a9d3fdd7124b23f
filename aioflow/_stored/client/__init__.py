"""The conversation with a stored object: calls, ticks, and the scripts that answer them."""
