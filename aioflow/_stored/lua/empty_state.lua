-- The state of a queue that a script makes by itself.

local function empty_state()
  return {
    order = 0, last_tick = 0, size = 0, held = 0, readers = 0, writers = 0, total_in = 0,
    total_out = 0, incomplete = 0, expired = 0, nbytes = 0,
    closed = false, cancelled = false, reason = false,
  }
end
