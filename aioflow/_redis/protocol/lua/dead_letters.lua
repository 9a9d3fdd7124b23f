-- A queue's dead letters: a queue of its own, which takes in what that one has buried.

local parent_prefix, parent_incarnation = string.match(PARENT, '^(.*}:)([^:]*):$')
local parent = R('HMGET', parent_prefix .. 'meta', 'incarnation', 'state2', 'state')
if parent[1] ~= parent_incarnation then return 1 end
if R('EXISTS', META) == 0 then
  R('HSET', META, 'incarnation', incarnation, 'state2', pack({
    order = 0, last_tick = 0, size = 0, held = 0, readers = 0, writers = 0, total_in = 0,
    total_out = 0, incomplete = 0, expired = 0, nbytes = 0,
    closed = false, cancelled = false, reason = false,
  }))
end

function kind.expire()
  while has_time() do
    local packed = R('LPOP', PARENT .. 'buried')
    if not packed then
      local queue = unpack_(parent[2] or parent[3])
      if queue.closed and (queue.reason or is_drained(queue)) then
        S.closed, S.reason = true, S.reason or queue.reason
      end
      return
    end
    spend(1)
    append(unpack(unpack_(packed)))
  end
end
