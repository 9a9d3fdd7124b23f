-- The calls on a queue. A waiting write keeps its entries under 'staged:' and its name, with their
-- indices in its batch as positions. It has passed `enqueued` rows, and dropped `repeats` of the rest.
--
-- From opening.lua: results
-- From calls.lua: chunks_of, fail, first, has_time, refer, save, spend, succeed, upgrade, wait
-- From counted.lua: begin_read, give, may_return, occupied, serve_readers, tell_flushers,
--   ungathered
-- From rows.lua: ROWS, append, claim_key, place, pop, put, release_key

local function is_drained(state)
  return state.size + state.held + state.writers + (state.retrying or 0) == 0
end

local function room()
  return (S.capacity or math.huge) - occupied()
end

local function staged_rows(write)
  return write.rows - write.enqueued - (write.repeats or 0)
end

function ops.enqueue(write)
  if S.closed then return fail(write, 'closed') end
  if write.delay then kind.begin_dating() end
  local free = write.over_capacity and math.huge or S.writers == 0 and room() or 0
  if kind.enqueue_entries then return kind.enqueue_entries(write, free) end
  while write.some and write.rows > math.max(1, free) do
    refer(table.remove(write.pieces), -1)
    write.rows = write.rows - 1
  end
  if write.rows <= free then
    append(write.pieces)
    return succeed(write, write.some and write.rows)
  end
  put(BASE .. 'staged:' .. write.name, 0, write.pieces)
  write.pieces, write.enqueued = nil, 0
  wait(write, 'writers')
end

ops.dequeue = begin_read

function ops.join(call)
  if S.reason then return fail(call, 'end') end
  if is_drained(S) then return succeed(call) end
  if call.now and not kind.is_paused then return fail(call, 'late') end
  upgrade(2)
  wait(call, 'joiners')
end

-- A plain read frees its keys at once. It returns before it is acknowledged, and a write that its
-- caller then causes must not be dropped.
function kind.take(wanted, read)
  local entries, rows = pop(ROWS, wanted, read)
  if S.unique_by and not read.lease then
    for _, entry in ipairs(entries) do release_key(entry) end
  end
  return entries, rows
end

function kind.left(call)
  if call.enqueued then
    for _, entry in ipairs((pop(BASE .. 'staged:' .. call.name, staged_rows(call)))) do
      refer(entry[2], -1)
    end
  end
end

function kind.acknowledge(read)
  S.held, S.total_out = S.held - read.rows, S.total_out + read.rows
  for _, entry in ipairs(read.held) do
    if read.lease then release_key(entry) end
    refer(entry[2], -1)
  end
end

function kind.restore(read, failure)
  S.held = S.held - read.rows
  for _, entry in ipairs(read.held) do
    if not read.lease then claim_key(entry) end
    if failure and kind.count_failure then kind.count_failure(entry, failure, read) else place(entry) end
  end
end

function kind.serve_closed(read)
  if S.writers > 0 then return false end
  if read.small and S.size > 0 then
    give(read)
  elseif S.size + may_return() < (read.small and 1 or read.want) then
    fail(read, 'end')
  else
    return false
  end
  return true
end

-- Name the first blob of one chunk that is granted in these results, if most of it is.
function kind.preview()
  for _, result in ipairs(results) do
    local entry = result[2] == 'ok' and type(result[3]) == 'table' and result[3][1]
    local piece = type(entry) == 'table' and entry[2]
    if piece and piece[3] and string.sub(piece[2], -2) == '.1' then
      local chunk = chunks_of(piece[2])[1]
      if 2 * piece[4] >= R('STRLEN', chunk) then return piece[2], chunk end
    end
  end
end

kind.size = ungathered

-- Whether only a write over the capacity can help the first reader of a priority queue.
local function is_deadlocked()
  return S.is_ranked and S.readers > 0 and occupied() == S.size and first('readers').least > S.size
end

-- Return how many of a waiting write's rows may go in now, or nil if it must wait on.
local function rows_to_admit(write)
  local left, free = staged_rows(write), room()
  if left <= math.max(0, free) or S.overflow or write.over_capacity then return left end
  local streams = write.enqueued > 0 or left > S.capacity
  if streams and free > 0 then return free end
  if is_deadlocked() then return streams and 1 or left end
end

local function serve_first_writer()
  if S.writers == 0 or S.cancelled or kind.is_paused then return false end
  local write = first('writers')
  if S.unique_by and not write.has_come_first then kind.come_first(write) end
  local rows = rows_to_admit(write)
  if not (rows and has_time()) then return false end
  local entries = pop(BASE .. 'staged:' .. write.name, rows)
  if kind.admit_staged then
    kind.admit_staged(write, entries, rows)
  else
    for i, entry in ipairs(entries) do entries[i] = entry[2] end
    append(entries)
    write.enqueued = write.enqueued + rows
  end
  spend(2)
  if write.enqueued == write.rows then succeed(write, write.some and write.rows) else save(write) end
  return true
end

function kind.settle()
  repeat
    while S.is_ranked and serve_first_writer() do end -- so that a reader sees every row that fits
    serve_readers()
  until not serve_first_writer()
  while (S.joiners or 0) > 0 and (S.reason or is_drained(S)) and has_time() do
    spend(1)
    if S.reason then fail(first('joiners'), 'end') else succeed(first('joiners')) end
  end
  tell_flushers()
end
