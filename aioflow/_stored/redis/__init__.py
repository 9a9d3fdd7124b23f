"""Redis as a store. Nothing else knows a Redis command or reply."""
