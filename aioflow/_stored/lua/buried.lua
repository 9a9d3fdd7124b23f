-- How dead letters follow their queue or subscription, whose keys start with `base`.
--
-- From calls.lua: is_stale, note_backlog
-- From rows.lua: entry_of_buried, number, place
-- From queue.lua: is_drained

local function take_in_buried(base, queue)
  for _, packed in ipairs(note_backlog(R('LPOP', base .. 'buried', 1000) or {})) do
    place(number(entry_of_buried(packed)))
  end
  if not is_stale and queue.closed and (queue.reason or is_drained(queue)) then
    S.closed, S.reason = true, S.reason or queue.reason
  end
end
