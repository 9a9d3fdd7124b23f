"""What lets threads and several loops share an object, and lets plain programs wait for one."""
