-- A queue's dead letters: a queue of its own, which takes in what that one has buried.
--
-- From arguments.lua: PARENT
-- From dead_letters_opening.lua: parent, parent_prefix
-- From buried.lua: take_in_buried

function kind.expire()
  take_in_buried(PARENT, unpack_(parent[2] or parent[3] or parent[4]))
end

-- The queue moves with them, or an older `requeue` would fail after it had taken some out.
function kind.moved_to_format_3()
  R('HSET', parent_prefix .. 'meta', 'format', 3, 'state', '', 'state2', '', 'state3', parent[3] or parent[4])
end
