-- A queue's dead letters: a queue of its own, which takes in what that one has buried.
--
-- From arguments.lua: PARENT
-- From dead_letters_opening.lua: parent, parent_prefix
-- From calls.lua: is_stale, note_backlog
-- From rows.lua: place, entry_of_buried, number
-- From queue.lua: is_drained

function kind.expire()
  for _, packed in ipairs(note_backlog(R('LPOP', PARENT .. 'buried', 1000) or {})) do
    place(number(entry_of_buried(packed)))
  end
  if is_stale then return end
  local queue = unpack_(parent[2] or parent[3] or parent[4])
  if queue.closed and (queue.reason or is_drained(queue)) then
    S.closed, S.reason = true, S.reason or queue.reason
  end
end

-- The queue moves with them, or an older `requeue` would fail after it had taken some out.
function kind.moved_to_format_3()
  R('HSET', parent_prefix .. 'meta', 'format', 3, 'state', '', 'state2', '', 'state3', parent[3] or parent[4])
end
