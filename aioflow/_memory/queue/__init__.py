"""The four queues: one set of rules, over a choice of buffer."""
