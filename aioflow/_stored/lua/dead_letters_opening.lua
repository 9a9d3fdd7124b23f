-- Dead letters exist for as long as their queue does, and are made by their first tick.
--
-- From arguments.lua: PARENT, incarnation

local parent_prefix, parent_incarnation = string.match(PARENT, '^(.*}:)([^:]*):$')
local parent = R('HMGET', parent_prefix .. 'meta', 'incarnation', 'state3', 'state2', 'state')
if parent[1] ~= parent_incarnation then return 1 end
local first_state = parent[2] and 'state3' or 'state2'
if R('HEXISTS', META, first_state) == 0 then
  R('HSET', META, 'incarnation', incarnation, first_state, pack({
    order = 0, last_tick = 0, size = 0, held = 0, readers = 0, writers = 0, total_in = 0,
    total_out = 0, incomplete = 0, expired = 0, nbytes = 0,
    closed = false, cancelled = false, reason = false,
  }))
end
