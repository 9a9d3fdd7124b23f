"""The topic, which gives each value to every subscription."""
