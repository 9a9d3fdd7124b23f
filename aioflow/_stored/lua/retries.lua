-- A queue's failed attempts. Entries that have used up theirs wait in the list 'buried' for the
-- next tick of the dead letters, as {piece, attempts, reason}, and then perhaps a key and a priority.
-- A queue without retries needs this only to requeue, and to tell its dead letters of a close.
--
-- From opening.lua: format
-- From calls.lua: HOLDER_DIED, fail, has_time, spend, succeed
-- From rows.lua: append, place, entry_of_buried, release_key
-- From queue.lua: is_drained

-- Its dead letters hold its values, so they move with it.
function kind.moved_to_format_3()
  local letters = BASE .. 'dead:meta'
  local state = R('HGET', letters, 'state2')
  R('HSET', letters, 'incarnation', 'letters', 'state2', '')
  if state then R('HSET', letters, 'state3', state) end
end

function kind.define_retries()
  kind.define_retries = nil
  local has_buried = false

  -- The mark of an entry whose holder died: the ms for which a pipeline runs it alone. That should
  -- be enough to crash again. The holder may have been idle for days, so a long time is believed
  -- only step by step. An older script notes no `given_at`.
  local function time_alone(entry, read)
    local before, held_for = entry[4] or 0, now - (read.given_at or now)
    local most = math.max(10 * 60 * 1000, 4 * before)
    return math.max(before, math.min(2 * held_for, most))
  end

  -- A crash among others does not name the culprit, so the entry gets more tries at running alone.
  -- They are few, as it may only kill together with others. One whose time had run out
  -- must outlive the one that then started beside it. And one attempt means one.
  local function most_attempts(reason, read)
    local extra = {alone = 0, among_others = 3, timed_out = 6}
    if reason ~= HOLDER_DIED or not read.isolates or S.max_attempts == 1 then return S.max_attempts end
    return S.max_attempts + extra[read.phase or 'among_others']
  end

  function kind.count_failure(entry, reason, read)
    local pauses = S.retry_after
    local backs_off = type(pauses) == 'table'
    if S.max_attempts or backs_off then
      entry[3] = (entry[3] or 0) + 1
      if S.max_attempts and reason == HOLDER_DIED then
        entry[4] = time_alone(entry, read)
      elseif entry[4] then
        entry[4] = false -- nil would leave a hole in the list
      end
    end
    if S.max_attempts and entry[3] >= most_attempts(reason, read) then
      release_key(entry)
      R('RPUSH', BASE .. 'buried', pack({entry[2], entry[3], reason, entry[6], entry[7]}))
      S.dead, has_buried = (S.dead or 0) + entry[2][1], true
    else
      place(entry, backs_off and pauses[math.min(entry[3], #pauses)] or pauses)
    end
  end

  -- Move a slice of the dead letters, at most `rows`, to the back of the queue. Answer how many.
  function ops.requeue(call)
    if S.closed then return fail(call, 'closed') end
    local dead_meta, moved, taken_in = BASE .. 'dead:meta', 0, 0
    while moved < call.rows and has_time() do
      spend(1)
      local letter = R('ZPOPMIN', BASE .. 'dead:letters:rows')[1]
      local buried = not letter and R('LPOP', BASE .. 'buried')
      if not (letter or buried) then break end
      local entry = letter and unpack_(letter) or entry_of_buried(buried)
      local rows = entry[2][1]
      if kind.accept then kind.accept({entry}) else append({entry[2]}) end
      moved, taken_in = moved + rows, taken_in + (letter and rows or 0)
    end
    if taken_in > 0 then
      local state = format == 3 and 'state3' or 'state2'
      local dead = S.letters or unpack_(R('HGET', dead_meta, state)) -- a subscription has them at hand
      dead.size, dead.total_out = dead.size - taken_in, dead.total_out + taken_in
      if not S.letters then R('HSET', dead_meta, state, pack(dead)) end
    end
    succeed(call, moved)
  end

  function kind.finish_tick()
    if has_buried or (S.closed and (S.reason or is_drained(S))) then
      for _, client in ipairs(R('ZRANGE', BASE .. 'dead:letters:clients', 0, -1)) do
        redis.pcall('SPUBLISH', BASE .. 'dead:letters:wake:' .. client, '')
      end
    end
  end
end

if S.max_attempts or S.retry_after then kind.define_retries() end
