-- A queue's failed attempts. 'retrying' holds entries by when they come back. Those that have
-- used up their attempts wait in the list 'buried' for the next tick of the dead letters.
-- A queue without retries needs this only to requeue, and to tell its dead letters of a close.
--
-- From opening.lua: format
-- From calls.lua: HOLDER_DIED, fail, has_time, now_due, spend, succeed
-- From queue.lua: append, bring_back, is_drained

kind.has_dead_letters = true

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

  -- Count a failed attempt. Return whether the entry stays out of the queue for now.
  function kind.keep_failed(entry, reason, read)
    local rows = entry[2][1]
    if S.max_attempts then
      entry[3], entry[4] = (entry[3] or 0) + 1, reason == HOLDER_DIED and time_alone(entry, read) or nil
    end
    if S.max_attempts and entry[3] >= most_attempts(reason, read) then
      R('RPUSH', BASE .. 'buried', pack({entry[2], entry[3], reason}))
      S.dead, has_buried = (S.dead or 0) + rows, true
    elseif S.retry_after then
      R('ZADD', BASE .. 'retrying', now + S.retry_after, pack(entry))
      S.retrying = (S.retrying or 0) + rows
    else
      return false
    end
    return true
  end

  function kind.expire()
    if (S.retrying or 0) == 0 then return end
    for _, packed in ipairs(now_due('retrying')) do
      local entry = unpack_(packed)
      R('ZREM', BASE .. 'retrying', packed)
      S.retrying = S.retrying - entry[2][1]
      bring_back(entry)
    end
  end

  -- Move a slice of the dead letters, at most `rows`, to the back of the queue. Answer how many.
  function ops.requeue(call)
    if S.closed then return fail(call, 'closed') end
    local dead_meta, moved, taken_in = BASE .. 'dead:meta', 0, 0
    while moved < call.rows and has_time() do
      spend(1)
      local entry = R('ZPOPMIN', BASE .. 'dead:letters:rows')[1]
      local buried = not entry and R('LPOP', BASE .. 'buried')
      if not (entry or buried) then break end
      local piece = entry and unpack_(entry)[2] or unpack_(buried)[1]
      append({piece})
      moved, taken_in = moved + piece[1], taken_in + (entry and piece[1] or 0)
    end
    if taken_in > 0 then
      local state = format == 3 and 'state3' or 'state2'
      local dead = unpack_(R('HGET', dead_meta, state))
      dead.size, dead.total_out = dead.size - taken_in, dead.total_out + taken_in
      R('HSET', dead_meta, state, pack(dead))
    end
    succeed(call, moved)
  end

  function kind.next_deadline()
    return (S.retrying or 0) > 0 and R('ZRANGE', BASE .. 'retrying', 0, 0, 'WITHSCORES')[2]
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
