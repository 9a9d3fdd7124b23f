-- The barrier. 'entries' holds the incomplete keys, and 'ready' holds
-- {arrival, insertion index, key, parts} by arrival. 'wants' has the waiting takes by size.
--
-- From calls.lua: fail, find, has_time, next_number, release, succeed, upgrade
-- From counted.lua: MOST_BYTES, begin_read, give, may_return, occupied, serve_readers, size_of,
--   tell_flushers
-- From remembered.lua: is_remembered, remember
-- From keyed.lua: NO_ROOM_NEEDED, begin_write, discard, drop_part, entry_of, new_entry, remove,
--   serve_one_writer, store, to_replan, writer_left

-- Return the rows of a write that go in, and those that are dropped as repeated or late.
local function sift(write)
  local kept, repeats, seen = {}, {}, {}
  for row, key in ipairs(write.keys) do
    local entry = S.remember and entry_of(key)
    local repeated = S.remember
      and (seen[key] or is_remembered(key) or (entry and entry.parts[write.component]))
    seen[key] = true
    table.insert(repeated and repeats or kept, row)
  end
  return kept, repeats
end

function kind.plan(write, refuse_new)
  local new, seen = 0, {}
  for _, row in ipairs((sift(write))) do
    local key = write.keys[row]
    local entry = seen[key]
    if entry == nil then entry = entry_of(key) end
    if not entry then new, entry = new + 1, {parts = {}, count = 0} end
    if entry.parts[write.component] then return 'twice', key end
    entry.parts[write.component], entry.count = true, entry.count + 1
    seen[key] = entry.count < S.width and entry
  end
  if refuse_new and new > 0 then return 'closed' end
  if S.capacity and new > S.capacity then return 'large', new end
  return nil, new > 0 and new or NO_ROOM_NEEDED
end

function kind.room()
  return (S.capacity or 1e15) - S.incomplete - occupied(), true
end

function kind.apply(write)
  local brought_new, kept, repeats = 0, sift(write)
  for _, row in ipairs(repeats) do drop_part(write.pieces[row]) end
  for _, row in ipairs(kept) do
    local key = write.keys[row]
    local entry = entry_of(key)
    if not entry then
      entry, brought_new = new_entry(key), 1
      entry.arrival, entry.index = next_number(), S.index
      S.incomplete = S.incomplete + 1
    end
    entry.parts[write.component], entry.count = write.pieces[row], entry.count + 1
    if entry.count < S.width then
      store(key, entry)
    else
      remove(key)
      remember(key)
      R('ZADD', BASE .. 'ready', entry.arrival, pack({entry.arrival, entry.index, key, entry.parts}))
      S.incomplete, S.size, S.total_in = S.incomplete - 1, S.size + 1, S.total_in + 1
    end
  end
  S.index = S.index + brought_new
end

function kind.resized()
  for _, each in ipairs(R('ZRANGE', BASE .. 'needs', (S.capacity or 1e15) + 1, '+inf', 'BYSCORE')) do
    to_replan[string.sub(each, 17)] = true
  end
end

function kind.drop()
  S.incomplete = S.incomplete - 1
end

ops.insert = begin_write

function ops.discard(call)
  local entry = entry_of(call.key)
  if entry then discard(call.key, entry) end
  succeed(call, entry and true)
end

-- The most keys that a take on the closed barrier could ever get.
local function within_reach(patient)
  return S.size + may_return() + S.pending + (patient and S.incomplete or 0)
end

function ops.take(read)
  if read.lease then upgrade(2) end
  local needed = read.small and 1 or math.max(1, read.want)
  if S.closed and within_reach(read.patient) < needed then return fail(read, 'end') end
  begin_read(read)
  if read.line then R('ZADD', BASE .. 'wants', read.small and 1 or read.want, read.name) end
end

function kind.take(rows, read)
  local taken, bytes = {}, 0
  while #taken < rows do
    local packed = R('ZPOPMIN', BASE .. 'ready')[1]
    local row = unpack_(packed)
    for _, piece in ipairs(row[4]) do bytes = bytes + size_of(piece) end
    if read.small and taken[1] and bytes > MOST_BYTES then
      R('ZADD', BASE .. 'ready', row[1], packed)
      break
    end
    taken[#taken + 1] = row
  end
  return taken, #taken
end

function kind.left(call)
  if call.keys then writer_left(call) else R('ZREM', BASE .. 'wants', call.name) end
end

function kind.acknowledge(read)
  S.held, S.total_out = S.held - read.rows, S.total_out + read.rows
  for _, row in ipairs(read.held) do release(row[4]) end
end

function kind.restore(read)
  S.held, S.size = S.held - read.rows, S.size + read.rows
  for _, row in ipairs(read.held) do R('ZADD', BASE .. 'ready', row[1], pack(row)) end
end

function kind.serve_closed(read)
  if not read.small or (read.patient and S.incomplete > 0) then return false end
  if serve_one_writer() then return true end
  if S.size > 0 then
    give(read)
  elseif within_reach(read.patient) == 0 then
    fail(read, 'end')
  else
    return false
  end
  return true
end

function kind.settle()
  repeat
    serve_readers()
    local hopeless = S.closed and S.readers > 0 and has_time() and R(
      'ZRANGE', BASE .. 'wants', within_reach(true) + 1, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
    if hopeless then fail(find(hopeless), 'end') end
  until not (hopeless or serve_one_writer())
  tell_flushers()
end
