-- What barriers and maps share: entries by key, their expiry, and writers that may pass each other.
-- An entry's `parts` has a piece, or false, for each component. The kind supplies:
--   plan(write)  -> error code and detail; or nil, the room it needs, and whether it needs a slot
--   room()       -> the room that is free, and whether a slot is
--   apply(write), and drop(key, entry), which takes an entry out of the kind's own counts.
--
-- From calls.lua: fail, find, first_score, grant, has_time, next_number, note_backlog, now_due,
--   refer, release, scan, spend, succeed, wait
-- From remembered.lua: forget_old_keys, remember

local NO_ROOM_NEEDED = -1e15
local to_replan = {}

local function entry_of(key)
  local packed = R('HGET', BASE .. 'entries', key)
  return packed and unpack_(packed)
end

local function new_entry(key)
  local entry = {parts = {}, count = 0}
  for component = 1, S.width do entry.parts[component] = false end
  if S.ttl then R('ZADD', BASE .. 'deadlines', now + S.ttl, key) end
  return entry
end

-- Have the writers that wait with this key planned afresh.
local function touch(key)
  if S.writers > 0 then
    for _, name in ipairs(R('SMEMBERS', BASE .. 'writing:' .. key)) do to_replan[name] = true end
  end
end

local function store(key, entry)
  R('HSET', BASE .. 'entries', key, pack(entry))
  touch(key)
end

local function remove(key)
  R('HDEL', BASE .. 'entries', key)
  if S.ttl then R('ZREM', BASE .. 'deadlines', key) end
  touch(key)
end

-- Whether a map's key is there, and some of its readers still wait for the next slice.
local function is_being_served(key, entry)
  return entry.complete and not entry.claim and R('EXISTS', BASE .. 'reading:' .. key) == 1
end

local function drop_part(piece)
  refer(piece, -1)
  S.dropped = (S.dropped or 0) + 1
end

local function discard(key, entry)
  kind.drop(key, entry)
  remove(key)
  release(entry.parts)
end

-- Drop a key and hand its parts to a client that listens: this one if it does, or if none does.
local function report(key, entry)
  kind.drop(key, entry)
  remove(key)
  remember(key)
  S.expired = S.expired + 1
  local listens = R('SISMEMBER', BASE .. 'listeners', me) == 1
  local client = not listens and R('SRANDMEMBER', BASE .. 'listeners') or me
  local id = -next_number()
  local call = {id = id, client = client, name = string.format('%s:%d', client, id)}
  call.copies = entry.parts
  grant(call, {key, entry.parts})
end

function kind.expire()
  for _, key in ipairs(note_backlog(forget_old_keys(1000))) do touch(key) end
  if not S.ttl then return end
  for _, key in ipairs(now_due('deadlines')) do
    local entry = entry_of(key)
    if entry.claim or is_being_served(key, entry) then
      entry.overdue = true
      store(key, entry)
      R('ZREM', BASE .. 'deadlines', key)
    else
      report(key, entry)
    end
  end
end

function kind.next_deadline()
  return S.ttl and first_score('deadlines')
end

function kind.drop_incomplete(cursor)
  return scan('entries', cursor, '*', function(key)
    local entry = entry_of(key)
    if entry and not entry.complete then report(key, entry) end
  end)
end

-- Waiting writers are indexed by the room they need. Equal needs sort by order of arrival.

local function ticket(write)
  return string.format('%016d', write.order) .. write.name
end

local function unindex(write)
  R('ZREM', BASE .. 'needs', ticket(write))
  R('ZREM', BASE .. 'needs-slot', ticket(write))
end

local function index(write, need, slot)
  R('ZADD', BASE .. (slot and 'needs-slot' or 'needs'), need, ticket(write))
end

local function oldest_within(key, bound, oldest)
  local from = '-inf'
  while true do
    local hit = R('ZRANGE', BASE .. key, from, bound, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
    if not hit[1] then return oldest end
    if not oldest or hit[1] < oldest then oldest = hit[1] end
    from = '(' .. hit[2]
  end
end

local function begin_write(write)
  if S.cancelled then return fail(write, 'closed') end
  local code, need, slot = kind.plan(write, S.closed)
  if code then return fail(write, code, need) end
  local room, slot_free = kind.room()
  if need <= room and (slot_free or not slot) then
    kind.apply(write)
    return succeed(write)
  end
  wait(write, 'writers')
  index(write, need, slot)
  S.pending = S.pending + #write.keys
  for _, key in ipairs(write.keys) do R('SADD', BASE .. 'writing:' .. key, write.name) end
end

local function writer_left(write)
  unindex(write)
  S.pending = S.pending - #write.keys
  for _, key in ipairs(write.keys) do R('SREM', BASE .. 'writing:' .. key, write.name) end
end

-- Let in the oldest writer that fits, or fail those that no longer can. Say whether any went.
local function serve_one_writer()
  if S.writers == 0 or S.cancelled then return false end
  local names, failed = to_replan, false
  to_replan = {}
  for name in pairs(names) do
    local write = find(name)
    if write then
      local code, need, slot = kind.plan(write, false)
      if code then
        fail(write, code, need)
        failed = true
      else
        unindex(write)
        index(write, need, slot)
      end
    end
  end
  if failed then return true end
  local room, slot_free = kind.room()
  local oldest = oldest_within('needs', room)
  if slot_free then oldest = oldest_within('needs-slot', room, oldest) end
  if not (oldest and has_time()) then return false end
  local write = find(string.sub(oldest, 17))
  spend(1 + #write.keys)
  succeed(write)
  kind.apply(write)
  return true
end
