-- What every kind of object shares: its payloads, and the life of a call.
--
-- A call is waiting (in the 'readers' or 'writers' line), or holds what it was granted until its
-- client acknowledges or cancels it, or is over. Each call gets exactly one verdict.
--
-- From arguments.lua: PARENT, ROOT, server_is_full
-- From opening.lua: format, mail, results, root

local HOLDER_DIED = 'its holder died'
local BLOBS = PARENT or BASE
local kind = {} -- the rules of one primitive
local ops = {} -- the calls that it takes, by name
local to_wake, soonest = {}, math.huge

-- Ask the calling client to tick again at this time.
local function due(at)
  soonest = math.min(soonest, at)
end

-- Work that grows with the object is done in slices, so that no tick blocks the server for long.
-- A unit is about what it costs to end one call or to drop one key.
local work_left, unfinished = 1000, false

local function spend(units)
  work_left = work_left - units
end

-- Say whether there is time for more of such work. If not, ask for another tick at once.
local function has_time()
  if work_left > 0 then return true end
  unfinished = true
  due(now)
  return false
end

-- Visit a hash's fields from a cursor on. Return the next cursor, or nil once all were visited.
local function scan(hash, cursor, pattern, visit)
  while has_time() do
    local page = R('HSCAN', BASE .. hash, cursor, 'MATCH', pattern, 'COUNT', 100)
    for i = 1, #page[2], 2 do
      if not has_time() then return cursor end -- the page is visited again
      visit(page[2][i])
    end
    spend(1 + #page[2] / 2)
    cursor = page[1]
    if cursor == '0' then return nil end
  end
  return cursor
end

-- What happened while no client ticked is taken in 1,000 at a time. Meanwhile the counts are stale.
local is_stale = false

local function note_backlog(slice)
  if #slice == 1000 then
    is_stale, unfinished = true, true
    due(now)
  end
  return slice
end

local function now_due(key, after_ms)
  return note_backlog(R('ZRANGE', BASE .. key, 0, now - (after_ms or 0), 'BYSCORE', 'LIMIT', 0, 1000))
end

local function first_score(key)
  return tonumber(R('ZRANGE', BASE .. key, 0, 0, 'WITHSCORES')[2] or '')
end

local function next_number()
  S.order = S.order + 1
  return S.order
end

local function wake_everyone()
  for _, client in ipairs(R('ZRANGE', ROOT .. 'clients', 0, -1)) do to_wake[client] = true end
end

-- Call this before storing anything that an older format lacks. Each format keeps the state in a
-- field of its own, and empties the earlier ones, so that older scripts fail before they write.
local function upgrade(needed)
  if format >= needed then return end
  format = needed
  R('HSET', META, 'format', format, 'state', '')
  if format == 3 then R('HSET', META, 'state2', '') end
  if format == 3 and kind.moved_to_format_3 then kind.moved_to_format_3() end
  wake_everyone()
end

-- Payloads. A piece is {rows, bytes} or {rows, blob, offset, length}; its rows are equally long.
-- A blob is named 'id.chunks', and is deleted when no byte of it is referred to.

local function chunks_of(blob)
  local keys = {}
  for i = 1, tonumber(string.match(blob, '%d+$')) do
    keys[i] = BLOBS .. 'blob:' .. blob .. ':' .. (i - 1)
  end
  return keys
end

local function delete_blob(blob)
  R('HDEL', BLOBS .. 'blobs', blob)
  for _, key in ipairs(chunks_of(blob)) do R('UNLINK', key) end
end

local function refer(piece, times)
  if piece and piece[3] and times ~= 0
    and R('HINCRBY', BLOBS .. 'blobs', piece[2], times * piece[4]) <= 0 then
    delete_blob(piece[2])
  end
end

local function release(pieces)
  for _, piece in ipairs(pieces) do refer(piece, -1) end
end

-- Keep the blobs that were uploaded for a call. Return false if there is no room for the call.
local function adopt(call)
  local whole = not server_is_full
  if not (call.blob or call.blobs) then return whole end
  local blobs = call.blobs or {{call.blob, call.bytes}}
  call.blobs = nil
  for _, blob in ipairs(blobs) do
    for _, key in ipairs(chunks_of(blob[1])) do
      whole = whole and R('PERSIST', key) == 1
    end
  end
  for _, blob in ipairs(blobs) do
    if whole then R('HSET', BLOBS .. 'blobs', blob[1], blob[2]) else delete_blob(blob[1]) end
  end
  return whole
end

-- Calls are cached for the tick, and written back at its end.

local cached, unsaved, stored = {}, {}, {}

local function find(name)
  if cached[name] == nil then
    local packed = R('HGET', ROOT .. 'calls', name)
    cached[name], stored[name] = packed and unpack_(packed), packed and true
  end
  return cached[name]
end

local function save(call)
  cached[call.name], unsaved[call.name] = call, call
end

local function forget(call)
  if stored[call.name] then R('HDEL', ROOT .. 'calls', call.name) end
  cached[call.name], unsaved[call.name], stored[call.name] = false, nil, nil
end

local function first(line)
  local name = R('ZRANGE', BASE .. line, 0, 0)[1]
  return name and find(name)
end

local mail_is_left = #mail == 1000 -- then new results go behind it

-- Return the ids of the calls whose verdicts are still in a client's mail.
local function unseen_by(client)
  local unseen = {}
  for _, packed in ipairs(R('LRANGE', ROOT .. 'mail:' .. client, 0, 999)) do
    unseen[unpack_(packed)[1]] = true
  end
  return unseen
end

-- By client: a copy of one small grant in its mail. It goes with the wake-up, and saves a round trip.
local early_grants = {}

local function tell(call, code, value, may_send_early)
  local result = {call.id, code, value or false}
  if call.client == me and not mail_is_left then
    results[#results + 1] = result
  else
    local packed = pack(result)
    R('RPUSH', ROOT .. 'mail:' .. call.client, packed)
    -- The copy skips the tick in which an older client would fail, so it must be able to read it.
    if may_send_early and #packed < 2048 and format <= (call.reads_format or 2) then
      early_grants[call.client] = early_grants[call.client] or packed
    end
    to_wake[call.client] = true
  end
end

-- An older client can take no more counts than its format has.
local function statistics(client)
  local counts = {
    kind.size and kind.size() or S.size, S.closed, S.writers, S.readers,
    S.total_in, S.total_out, S.incomplete, S.expired, S.nbytes,
  }
  if client == me or format > 1 then
    counts[10], counts[11], counts[12] = kind.take and S.held or 0, S.dropped or 0, S.dead or 0
    if S.resized then counts[13] = S.capacity or false end
  end
  if (S.retrying or 0) > 0 and (client == me or format > 2) then
    counts[13], counts[14] = S.capacity or false, S.retrying
  end
  return counts
end

local function wait(call, line)
  call.line, call.order, call.reads_format = line, next_number(), 3
  S[line] = (S[line] or 0) + 1
  R('ZADD', BASE .. line, call.order, call.name)
  save(call)
end

local function stop_waiting(call)
  if call.line then
    if kind.left then kind.left(call) end
    if call.flushes then R('SREM', BASE .. 'flushers', call.name) end
    S[call.line] = S[call.line] - 1
    R('ZREM', BASE .. call.line, call.name)
    call.line = nil
  end
end

local function succeed(call, value)
  stop_waiting(call)
  forget(call)
  tell(call, 'ok', value)
end

-- Answer a call that works in slices. With a cursor, its client sends it again.
local function succeed_unless(call, cursor)
  if cursor then tell(call, 'again', cursor) else succeed(call) end
end

local function grant(call, value, may_send_early)
  stop_waiting(call)
  call.held = value
  save(call)
  tell(call, 'ok', call.max_hold and {call.given_at, value} or value, may_send_early)
end

local function fail(call, code, detail)
  local facts = {detail or call.enqueued or 0, S.reason, statistics(call.client)}
  if S.closed then spend(1) end
  stop_waiting(call)
  release(call.pieces or {})
  forget(call)
  tell(call, code, facts)
end

-- A failure is the reason why a lease counts as a failed attempt.
local function finish(call, acknowledged, failure)
  forget(call)
  release(call.copies or {})
  if call.carried then kind.count_carried(call, -call.rows) end
  if call.max_hold then R('ZREM', ROOT .. 'holds', call.name) end
  if call.id > 0 then -- not an expiry report, or a client's name
    if acknowledged then kind.acknowledge(call) else kind.restore(call, failure) end
  end
end

local function cancel(call, failure)
  if call.line then fail(call, 'withdrawn') else finish(call, false, failure) end
end

-- While work is unfinished, a call may be waiting only for a later slice. So it joins the list
-- 'late', which is judged once the slices are done.
local function time_is_up(call)
  if call.line and kind.last_chance then kind.last_chance(call) end
  if not call.line or call.overdue then return end
  if not unfinished then return fail(call, 'late') end
  root.has_late = true
  R('RPUSH', ROOT .. 'late', call.name)
end

-- Take a step with a call. That of a subscription is taken there, unless the news there ends it.
local function with_call(step, call, ...)
  if not call.subscription then return step(call, ...) end
  kind.within(call, function(...)
    if not call.name or find(call.name) then step(call, ...) end
  end, ...)
end
