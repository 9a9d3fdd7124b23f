-- The FIFO queue. 'rows' holds entries by position, so returned rows regain their place. An entry
-- is {position, piece}, then its failed attempts if it has any. Last comes the reason, for a dead
-- letter, or else the ms for which to run it alone, if its last holder died.
-- A waiting write keeps its pieces in the same form under 'staged:' and its name.
--
-- From opening.lua: results
-- From calls.lua: chunks_of, fail, first, has_time, refer, save, spend, succeed, upgrade, wait
-- From counted.lua: MOST_BYTES, MOST_PIECES, begin_read, give, may_return, occupied, serve_readers,
--   size_of, tell_flushers, ungathered

local function split(piece, rows)
  local rest = piece[1] - rows
  local bytes = size_of(piece) / piece[1] * rows
  if piece[3] then
    return {rows, piece[2], piece[3], bytes}, {rest, piece[2], piece[3] + bytes, piece[4] - bytes}
  end
  return {rows, string.sub(piece[2], 1, bytes)}, {rest, string.sub(piece[2], bytes + 1)}
end

kind.split = split

-- Store pieces as entries, from a position on, and return the next position. A batch's small pieces
-- of one row come packed already, which halves the time for which a large batch blocks the server.
local function put(key, position, pieces, attempts, reason)
  local arguments, count = {}, 0
  for i, piece in ipairs(pieces) do
    local is_packed = type(piece) == 'string'
    arguments[count + 1] = string.format('%d', position)
    arguments[count + 2] = is_packed
      and struct.pack('>BBI8c0', 0x92, 0xcf, position, piece) -- a list of two, and first a uint64
      or pack({position, piece, attempts, reason})
    position, count = position + (is_packed and 1 or piece[1]), count + 2
    if count == 1000 or i == #pieces then -- `unpack` fails at 8,000 values
      R('ZADD', key, unpack(arguments, 1, count))
      count = 0
    end
  end
  return position
end

local function put_entry(key, entry)
  put(key, entry[1], {entry[2]}, entry[3], entry[4])
end

-- Remove rows. For a read that may be short, stop at the limits of one call. For a lease, a row
-- that has failed goes alone.
local function pop(key, wanted, read)
  local taken, rows, bytes = {}, 0, 0
  while rows < wanted do
    local entry = unpack_(R('ZPOPMIN', key)[1])
    local alone = read and read.lease and S.max_attempts and entry[3]
    if alone and rows == 0 then wanted = 1 end
    if entry[2][1] > wanted - rows then
      local head, tail = split(entry[2], wanted - rows)
      put(key, entry[1] + wanted - rows, {tail}, entry[3], entry[4])
      entry[2] = head
    end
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

local function append(pieces, attempts, reason)
  local first_position = S.total_in
  S.total_in = put(BASE .. 'rows', first_position, pieces, attempts, reason)
  S.size = S.size + S.total_in - first_position
  spend(#pieces / 10)
end

local function is_drained(state)
  return state.size + state.held + state.writers + (state.retrying or 0) == 0
end

local function room()
  return (S.capacity or math.huge) - occupied()
end

function ops.enqueue(write)
  if S.closed then return fail(write, 'closed') end
  local free = write.over_capacity and math.huge or S.writers == 0 and room() or 0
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
  if call.now then return fail(call, 'late') end
  upgrade(2)
  wait(call, 'joiners')
end

function kind.take(rows, read)
  return pop(BASE .. 'rows', rows, read)
end

function kind.left(call)
  if call.enqueued then
    for _, entry in ipairs((pop(BASE .. 'staged:' .. call.name, call.rows - call.enqueued))) do
      refer(entry[2], -1)
    end
  end
end

function kind.acknowledge(read)
  S.held, S.total_out = S.held - read.rows, S.total_out + read.rows
  for _, entry in ipairs(read.held) do refer(entry[2], -1) end
end

local function bring_back(entry)
  put_entry(BASE .. 'rows', entry)
  S.size = S.size + entry[2][1]
end

function kind.restore(read, failure)
  S.held = S.held - read.rows
  for _, entry in ipairs(read.held) do
    if not (failure and kind.keep_failed and kind.keep_failed(entry, failure, read)) then
      bring_back(entry)
    end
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

local function serve_writers()
  while S.writers > 0 and not S.cancelled do
    local write = first('writers')
    local streams = write.enqueued > 0 or write.rows > (S.capacity or math.huge)
    local rows = math.min(room(), write.rows - write.enqueued)
    if rows < (streams and 1 or write.rows) or not has_time() then return end
    local pieces = {}
    for i, entry in ipairs((pop(BASE .. 'staged:' .. write.name, rows))) do pieces[i] = entry[2] end
    append(pieces)
    spend(2)
    write.enqueued = write.enqueued + rows
    if write.enqueued == write.rows then succeed(write) else save(write) end
    serve_readers()
  end
end

function kind.settle()
  serve_readers()
  serve_writers()
  while (S.joiners or 0) > 0 and (S.reason or is_drained(S)) and has_time() do
    spend(1)
    if S.reason then fail(first('joiners'), 'end') else succeed(first('joiners')) end
  end
  tell_flushers()
end
