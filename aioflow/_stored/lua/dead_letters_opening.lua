-- Dead letters exist for as long as their queue does, and are made by their first tick.
--
-- From arguments.lua: PARENT, incarnation
-- From empty_state.lua: empty_state

local parent_prefix, parent_incarnation = string.match(PARENT, '^(.*}:)([^:]*):$')
local parent = R('HMGET', parent_prefix .. 'meta', 'incarnation', 'state3', 'state2', 'state')
if parent[1] ~= parent_incarnation then return 1 end
local first_state = parent[2] and 'state3' or 'state2'
if R('HEXISTS', META, first_state) == 0 then
  R('HSET', META, 'incarnation', incarnation, first_state, pack(empty_state()))
end
