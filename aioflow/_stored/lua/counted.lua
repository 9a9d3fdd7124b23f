-- Readers that wait for a number of rows, and may linger: those of queues and barriers.
-- S.size counts the rows that are ready, S.held those granted and not yet acknowledged, and
-- S.carried those among them that take up no room: what pipelines hold, and the plain reads of a
-- queue that drops. S.unawaited counts the carried ones that do not delay the clean end.
-- The kind supplies serve_closed(read), and take(rows, read), which returns what it took and
-- the number of rows in that. While it `is_paused`, no reader is served.
--
-- From arguments.lua: ROOT
-- From opening.lua: root
-- From calls.lua: due, fail, find, first, grant, has_time, save, spend, stop_waiting, to_wake,
--   unfinished, upgrade, wait

local MOST_PIECES, MOST_BYTES = 100000, 2 ^ 30 -- in one call

local is_behind = false -- whether the first reader waits only for the next slice

local function size_of(piece)
  return piece[4] or #piece[2]
end

-- Rows that could come back and satisfy a reader. An error does not wait for them.
local function may_return()
  return S.reason and 0 or S.held - (S.unawaited or 0) + (S.retrying or 0)
end

function kind.count_carried(read, rows)
  if read.carried then S.carried = (S.carried or 0) + rows end
  if read.unawaited then S.unawaited = (S.unawaited or 0) + rows end
end

local function give(read)
  local share = read.shares and math.ceil(S.size / math.max(1, S.readers)) or S.size
  local taken, rows = kind.take(math.min(share, read.want), read)
  S.size, S.held, read.rows = S.size - rows, S.held + rows, rows
  kind.count_carried(read, rows)
  if read.lease then read.given_at = now end
  if read.max_hold then
    root.has_holds = true
    R('ZADD', ROOT .. 'holds', now + read.max_hold, read.name)
  end
  stop_waiting(read)
  read.op, read.want, read.least, read.small, read.linger = nil -- a smaller record packs faster
  grant(read, taken, not read.lease) -- a lease that is still in the mail counts as untouched
end

local function serve_readers()
  is_behind = kind.is_paused
  while S.readers > 0 and not kind.is_paused do
    local read = first('readers')
    local ripe = read.ripe_at and read.ripe_at <= now
    if S.size >= (ripe and 1 or read.least) then
      is_behind = not has_time()
      if is_behind then return end
      give(read)
      spend(2 + #read.held / 10)
    elseif not (S.closed and has_time() and kind.serve_closed(read)) then
      if S.size > 0 and read.linger and not read.ripe_at then
        read.ripe_at, to_wake[read.client] = now + read.linger, true
        save(read)
      end
      if read.ripe_at and not ripe then due(read.ripe_at) end
      return
    end
  end
end

local function begin_read(read)
  if read.carried then upgrade(2) end
  if read.max_hold then upgrade(3) end
  if S.overflow and not read.lease then read.carried = true end
  if read.want == 0 or (S.readers == 0 and S.size >= read.least and not kind.is_paused) then
    give(read)
  else
    wait(read, 'readers')
    if read.flushes then R('SADD', BASE .. 'flushers', read.name) end
    serve_readers()
  end
end

-- Tell the pipelines that wait for rows that the end, or a join, may be waiting for what they hold.
local function tell_flushers()
  if S.readers > 0 and S.writers == 0 and not unfinished and (S.closed or (S.joiners or 0) > 0) then
    for _, name in ipairs(R('SMEMBERS', BASE .. 'flushers')) do fail(find(name), 'dry') end
  end
end

-- A reader that waits for more has gathered all the rows that are ready. That of a priority queue
-- cannot, since it does not know which will come out next.
local function ungathered()
  return (S.readers == 0 or is_behind or S.is_ranked) and S.size or 0
end

-- Rows that count against the capacity.
local function occupied()
  return S.held - (S.carried or 0) + (S.retrying or 0) + ungathered()
end

function kind.last_chance(call)
  if call.linger then
    call.least = 1
    serve_readers()
  end
end
