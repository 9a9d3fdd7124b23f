-- A queue's dead letters: a queue of its own, which takes in what that one has buried.
--
-- From arguments.lua: PARENT
-- From dead_letters_opening.lua: parent
-- From calls.lua: is_stale, note_backlog
-- From queue.lua: append, is_drained

function kind.expire()
  for _, packed in ipairs(note_backlog(R('LPOP', PARENT .. 'buried', 1000) or {})) do
    local piece, attempts, reason = unpack(unpack_(packed))
    append({piece}, attempts, reason)
  end
  if is_stale then return end
  local queue = unpack_(parent[2] or parent[3] or parent[4])
  if queue.closed and (queue.reason or is_drained(queue)) then
    S.closed, S.reason = true, S.reason or queue.reason
  end
end
