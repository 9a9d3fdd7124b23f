-- How a queue keeps its elements. 'rows' holds entries by position, or in a priority queue by
-- priority and then position, so returned rows regain their place. An entry is a list of:
--
--   1  its position
--   2  its piece
--   3  its failed attempts
--   4  the reason, for a dead letter; or else the ms for which to run it alone, if its holder died
--   5  when it was first due. Such an entry of 'rows' is also in 'dated', by that time
--   6  its key
--   7  its priority, as text
--
-- It may end after any item from the second on, and has false for those that it lacks. A priority
-- queue's all have seven, so their bytes sort as their positions do.
--
-- From calls.lua: refer, spend
-- From counted.lua: MOST_BYTES, MOST_PIECES, size_of

local ROWS = BASE .. 'rows'

local function split(piece, rows)
  local rest = piece[1] - rows
  local bytes = size_of(piece) / piece[1] * rows
  if piece[3] then
    return {rows, piece[2], piece[3], bytes}, {rest, piece[2], piece[3] + bytes, piece[4] - bytes}
  end
  return {rows, string.sub(piece[2], 1, bytes)}, {rest, string.sub(piece[2], bytes + 1)}
end

-- Leave an entry its first rows, and return an entry of the others.
local function cut(entry, rows)
  local head, tail = split(entry[2], rows)
  entry[2] = head
  return {entry[1] + rows, tail, unpack(entry, 3)}
end

kind.cut = cut

-- Store pieces as entries, from a position on, and return the next position. A batch's small pieces
-- of one row come packed already, which halves the time for which a large batch blocks the server.
local function put(key, position, pieces)
  local arguments, count = {}, 0
  for i, piece in ipairs(pieces) do
    local is_packed = type(piece) == 'string'
    arguments[count + 1] = string.format('%d', position)
    arguments[count + 2] = is_packed
      and struct.pack('>BBI8c0', 0x92, 0xcf, position, piece) -- a list of two, and first a uint64
      or pack({position, piece})
    position, count = position + (is_packed and 1 or piece[1]), count + 2
    if count == 1000 or i == #pieces then -- `unpack` fails at 8,000 values
      R('ZADD', key, unpack(arguments, 1, count))
      count = 0
    end
  end
  return position
end

local function put_entry(key, entry)
  local packed, is_ready = pack(entry), key == ROWS
  R('ZADD', key, is_ready and S.is_ranked and entry[7] or string.format('%d', entry[1]), packed)
  if is_ready and entry[5] then R('ZADD', BASE .. 'dated', entry[5], packed) end
end

-- Remove rows. For a read that may be short, stop at the limits of one call. For a lease, a row
-- that has failed goes alone.
local function pop(key, wanted, read)
  local taken, rows, bytes = {}, 0, 0
  while rows < wanted do
    local packed = R('ZPOPMIN', key)[1]
    local entry = unpack_(packed)
    if entry[5] then R('ZREM', BASE .. 'dated', packed) end
    local alone = read and read.lease and S.max_attempts and entry[3]
    if alone and rows == 0 then wanted = 1 end
    if entry[2][1] > wanted - rows then put_entry(key, cut(entry, wanted - rows)) end
    bytes = bytes + size_of(entry[2])
    if rows > 0 and read and read.small and (alone or #taken == MOST_PIECES or bytes > MOST_BYTES) then
      put_entry(key, entry)
      break
    end
    rows = rows + entry[2][1]
    taken[#taken + 1] = entry
  end
  return taken, rows
end

-- Add pieces that need no entry of more than two items.
local function append(pieces)
  local first_position = S.total_in
  S.total_in = put(ROWS, first_position, pieces)
  S.size = S.size + S.total_in - first_position
  spend(#pieces / 10)
end

-- Give an entry the next position.
local function number(entry)
  entry[1], S.total_in = S.total_in, S.total_in + entry[2][1]
  return entry
end

-- Return the dead letter that an item of 'buried' stands for. It has no position yet.
local function entry_of_buried(packed)
  local piece, attempts, reason, key, priority = unpack(unpack_(packed))
  if key or priority then return {0, piece, attempts, reason, false, key, priority} end
  return {0, piece, attempts, reason}
end

-- 'claimed' counts, by key, the entries that are queued, delayed or leased. A key has several only
-- if one was requeued, or came back from a plain read.
local function claim_key(entry)
  if S.unique_by then R('HINCRBY', BASE .. 'claimed', entry[6], 1) end
end

local function release_key(entry)
  if S.unique_by and R('HINCRBY', BASE .. 'claimed', entry[6], -1) <= 0 then
    R('HDEL', BASE .. 'claimed', entry[6])
  end
end

-- Count and free an entry that leaves without being read.
local function drop(entry)
  release_key(entry)
  if S.remember then R('ZREM', BASE .. 'remembered', entry[6]) end
  refer(entry[2], -1)
  S.dropped = (S.dropped or 0) + entry[2][1]
end

-- Let an entry take its place: now, or after a delay. 'retrying' holds those that wait, by when
-- they are due or else expire, and S.retrying counts them. Released scripts need those names.
local function place(entry, delay)
  if S.ttl and entry[5] <= now - S.ttl then
    drop(entry)
  elseif delay and delay > 0 then
    R('ZADD', BASE .. 'retrying', math.min(now + delay, S.ttl and entry[5] + S.ttl or math.huge), pack(entry))
    S.retrying = (S.retrying or 0) + entry[2][1]
  else
    put_entry(ROWS, entry)
    S.size = S.size + entry[2][1]
  end
end
