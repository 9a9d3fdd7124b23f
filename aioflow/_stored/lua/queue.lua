-- The FIFO queue. 'rows' holds entries by position, so returned rows regain their place. An entry
-- is {position, piece}, then its failed attempts if it has any. Last comes the reason, for a dead
-- letter, or else true if its last holder died.
-- A waiting write keeps its pieces in the same form under 'staged:' and its name.

local function split(piece, rows)
  local rest = piece[1] - rows
  local bytes = size_of(piece) / piece[1] * rows
  if piece[3] then
    return {rows, piece[2], piece[3], bytes}, {rest, piece[2], piece[3] + bytes, piece[4] - bytes}
  end
  return {rows, string.sub(piece[2], 1, bytes)}, {rest, string.sub(piece[2], bytes + 1)}
end

local function put(key, position, piece, attempts, reason)
  R('ZADD', key, string.format('%d', position), pack({position, piece, attempts, reason}))
  return position + piece[1]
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
      put(key, entry[1] + wanted - rows, tail, entry[3], entry[4])
      entry[2] = head
    end
    bytes = bytes + size_of(entry[2])
    if rows > 0 and read and read.small and (alone or #taken == MOST_PIECES or bytes > MOST_BYTES) then
      put(key, unpack(entry))
      break
    end
    rows = rows + entry[2][1]
    taken[#taken + 1] = entry
  end
  return taken, rows
end

-- Split an entry wherever a row that is named follows one that is not, or the reverse.
function kind.runs_of(entry, is_named)
  local runs, start, rest = {}, entry[1], entry[2]
  for position = start + 1, start + rest[1] - 1 do
    if is_named[position] ~= is_named[position - 1] then
      local head, tail = split(rest, position - start)
      table.insert(runs, {start, head, entry[3], entry[4]})
      start, rest = position, tail
    end
  end
  table.insert(runs, {start, rest, entry[3], entry[4]})
  return runs
end

local function append(piece, attempts, reason)
  S.total_in = put(BASE .. 'rows', S.total_in, piece, attempts, reason)
  S.size = S.size + piece[1]
end

local function is_drained(state)
  return state.size + state.held + state.writers + (state.retrying or 0) == 0
end

local function room()
  return (S.capacity or math.huge) - occupied()
end

function ops.enqueue(write)
  if S.closed then return fail(write, 'closed') end
  local free = S.writers == 0 and room() or 0
  while write.some and write.rows > math.max(1, free) do
    refer(table.remove(write.pieces), -1)
    write.rows = write.rows - 1
  end
  if write.rows <= free then
    for _, piece in ipairs(write.pieces) do append(piece) end
    return succeed(write, write.some and write.rows)
  end
  local position = 0
  for _, piece in ipairs(write.pieces) do
    position = put(BASE .. 'staged:' .. write.name, position, piece)
  end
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
  put(BASE .. 'rows', unpack(entry))
  S.size = S.size + entry[2][1]
end

function kind.restore(read, failure)
  S.held = S.held - read.rows
  for _, entry in ipairs(read.held) do
    if not (failure and kind.keep_failed and kind.keep_failed(entry, failure)) then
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

function kind.size()
  return S.readers > 0 and 0 or S.size
end

local function serve_writers()
  while S.writers > 0 and not S.cancelled do
    local write = first('writers')
    local streams = write.enqueued > 0 or write.rows > (S.capacity or math.huge)
    local rows = math.min(room(), write.rows - write.enqueued)
    if rows < (streams and 1 or write.rows) then return end
    for _, entry in ipairs((pop(BASE .. 'staged:' .. write.name, rows))) do append(entry[2]) end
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
