-- The staging map. An unstage claims its key, whose parts go only when it is acknowledged.
-- 'free' holds the complete keys that nobody claims, in reading order. Readers wait in
-- 'reading:' and their key, or in 'keyless'. S.held counts the claims that will empty a key.
-- 'unserved' holds the keys whose readers wait for the next slice.
--
-- From calls.lua: fail, first, grant, has_time, next_number, refer, scan, spend, succeed,
--   succeed_unless, to_wake, wait
-- From remembered.lua: is_remembered, remember
-- From keyed.lua: NO_ROOM_NEEDED, begin_write, discard, drop_part, entry_of, is_being_served,
--   new_entry, report, serve_one_writer, store, touch, writer_left

local changed = {}

local function line_of(read)
  return read.key and 'reading:' .. read.key or 'keyless'
end

local function bytes_of(sizes)
  local total = 0
  for _, size in pairs(sizes) do total = total + size end
  return total
end

local function offer(key, entry)
  R('ZADD', BASE .. 'free', S.ordered and 0 or entry.complete, key)
  changed[key] = true
end

-- Return a write without the parts that are dropped as repeated or late, and their pieces.
local function sift(write, key, entry)
  if not S.remember then return write, {} end
  local kept, repeats = {places = {}, sizes = {}, pieces = {}}, {}
  local late = is_remembered(key) or (entry and entry.complete)
  for i, place in ipairs(write.places) do
    if late or (entry and entry.parts[place]) then
      table.insert(repeats, write.pieces[i])
    else
      for field, values in pairs(kept) do table.insert(values, write[field][i]) end
    end
  end
  return kept, repeats
end

function kind.plan(given, refuse_new)
  local key = given.keys[1]
  local entry = entry_of(key)
  local write = sift(given, key, entry)
  if not write.places[1] then return nil, NO_ROOM_NEEDED end
  if refuse_new and (not entry or entry.complete) then return 'closed' end
  if entry and entry.emptying and (given.order or math.huge) > entry.complete then
    return nil, math.huge -- it came after the key, so wait and see whether that goes
  end
  local need, count = bytes_of(write.sizes), #write.places
  local total = need
  if entry then
    for _, place in ipairs(write.places) do
      if entry.complete or entry.parts[place] then return 'twice', key end
    end
    total, count = need + bytes_of(entry.sizes), count + entry.count
  end
  if S.memory_limit and total > S.memory_limit then return 'large', total end
  if R('EXISTS', BASE .. 'reading:' .. key) == 1 then return nil, NO_ROOM_NEEDED end
  return nil, need, count == S.width
end

function kind.room()
  return (S.memory_limit or 1e15) - S.nbytes, S.size < (S.capacity or math.huge)
end

function kind.apply(given)
  local key = given.keys[1]
  local entry = entry_of(key)
  local write, repeats = sift(given, key, entry)
  for _, piece in ipairs(repeats) do drop_part(piece) end
  if not write.places[1] then return end
  if not entry then
    entry, S.incomplete = new_entry(key), S.incomplete + 1
    entry.sizes = {}
  end
  for i, place in ipairs(write.places) do
    entry.parts[place], entry.sizes[place] = write.pieces[i], write.sizes[i]
  end
  entry.count, S.nbytes = entry.count + #write.places, S.nbytes + bytes_of(write.sizes)
  if entry.count == S.width then
    entry.complete = next_number()
    S.incomplete, S.size, S.total_in = S.incomplete - 1, S.size + 1, S.total_in + 1
    remember(key)
    offer(key, entry)
  end
  store(key, entry)
end

function kind.drop(key, entry)
  if entry.complete then S.size = S.size - 1 else S.incomplete = S.incomplete - 1 end
  if entry.emptying then S.held = S.held - 1 end
  S.nbytes = S.nbytes - bytes_of(entry.sizes)
  R('ZREM', BASE .. 'free', key)
  changed[key] = true
end

ops.stage = begin_write

function ops.discard(call)
  local entry = entry_of(call.key)
  if entry and is_being_served(call.key, entry) then return succeed_unless(call, '') end
  if entry then discard(call.key, entry) end
  succeed(call, entry and not entry.emptying)
end

function ops.clear(call)
  succeed_unless(call, scan('entries', call.cursor or '0', '*', function(key)
    local entry = entry_of(key)
    if entry then discard(key, entry) end
  end))
end

local function deliver(read, key, entry)
  local pieces = {}
  for i, place in ipairs(read.places) do
    if not entry.parts[place] then return fail(read, 'taken', key) end
    pieces[i] = entry.parts[place]
  end
  for _, piece in ipairs(pieces) do refer(piece, 1) end
  read.copies = pieces
  if not read.peek then
    read.claim, entry.claim, entry.emptying = key, read.name, #pieces == entry.count
    if entry.emptying then S.held = S.held + 1 end
    R('ZREM', BASE .. 'free', key)
    store(key, entry)
  end
  grant(read, {key, pieces}, true)
end

local function can_never_come(key, entry)
  return S.closed and not entry and R('EXISTS', BASE .. 'writing:' .. key) == 0
end

local function serve_key(key)
  local entry = entry_of(key)
  local hopeless, served = can_never_come(key, entry), 0
  while hopeless or (entry and entry.complete and not entry.claim) do
    local read = first('reading:' .. key)
    if not read then break end
    -- Released scripts know nothing of 'unserved', so a reader of theirs is never left to it.
    if served > 0 and read.reads_format and not has_time() then
      S.has_unserved, to_wake[read.client] = true, true
      R('SADD', BASE .. 'unserved', key)
      return
    end
    served = served + 1
    spend(2)
    if hopeless then
      fail(read, 'end')
    else
      local keyless = first('keyless')
      deliver(keyless and keyless.order < read.order and keyless or read, key, entry)
    end
  end
  if entry and entry.overdue and not entry.claim then report(key, entry) end
end

local function serve_readers()
  while next(changed) do
    local keys = changed
    changed = {}
    for key in pairs(keys) do serve_key(key) end
  end
  while S.readers > 0 do
    local read, key = first('keyless'), R('ZRANGE', BASE .. 'free', 0, 0)[1]
    if read and key then
      local entry = entry_of(key)
      if S.has_unserved and is_being_served(key, entry) then return end
      deliver(read, key, entry)
    elseif read and S.closed and S.size + S.incomplete + S.writers == 0 and has_time() then
      fail(read, 'end')
    else
      return
    end
  end
end

if S.has_unserved then
  for _, key in ipairs(R('SMEMBERS', BASE .. 'unserved')) do changed[key] = true end
  R('DEL', BASE .. 'unserved')
  S.has_unserved = nil
end

function ops.read(read)
  wait(read, 'readers')
  R('ZADD', BASE .. line_of(read), read.order, read.name)
  if read.key then
    changed[read.key] = true
    touch(read.key)
  end
  serve_readers()
end

function kind.left(call)
  if call.keys then
    writer_left(call)
    changed[call.keys[1]] = true
  else
    R('ZREM', BASE .. line_of(call), call.name)
    if call.key then touch(call.key) end
  end
end

local function end_claim(read, taken)
  local key = read.claim
  local entry = key and entry_of(key)
  if not entry or entry.claim ~= read.name then return end -- a peek, or the key was discarded
  if taken and entry.emptying then
    S.total_out = S.total_out + 1
    return discard(key, entry)
  end
  for _, place in ipairs(taken and read.places or {}) do
    refer(entry.parts[place], -1)
    S.nbytes, entry.count = S.nbytes - entry.sizes[place], entry.count - 1
    entry.parts[place], entry.sizes[place] = false, 0
  end
  if entry.emptying then S.held = S.held - 1 end
  entry.claim, entry.emptying = nil, nil
  store(key, entry)
  offer(key, entry)
end

function kind.acknowledge(read) end_claim(read, true) end

function kind.restore(read) end_claim(read, false) end

function kind.review_on_close(read)
  if read.key and can_never_come(read.key, entry_of(read.key)) then fail(read, 'end') end
end

function kind.size()
  return S.size - S.held
end

function kind.settle()
  repeat serve_readers() until not serve_one_writer()
end
