-- The FIFO queue. 'rows' holds {position, piece} by position, so returned rows regain their place.
-- A waiting write keeps its pieces in the same form under 'staged:' and its name.

local function split(piece, rows)
  local rest = piece[1] - rows
  local bytes = size_of(piece) / piece[1] * rows
  if piece[3] then
    return {rows, piece[2], piece[3], bytes}, {rest, piece[2], piece[3] + bytes, piece[4] - bytes}
  end
  return {rows, string.sub(piece[2], 1, bytes)}, {rest, string.sub(piece[2], bytes + 1)}
end

local function put(key, position, piece)
  R('ZADD', key, string.format('%d', position), pack({position, piece}))
  return position + piece[1]
end

local function pop(key, wanted, may_stop)
  local taken, rows, bytes = {}, 0, 0
  while rows < wanted do
    local entry = unpack_(R('ZPOPMIN', key)[1])
    if entry[2][1] > wanted - rows then
      local head, tail = split(entry[2], wanted - rows)
      put(key, entry[1] + wanted - rows, tail)
      entry[2] = head
    end
    if may_stop and rows > 0 and (#taken == MOST_PIECES or bytes + size_of(entry[2]) > MOST_BYTES) then
      put(key, entry[1], entry[2])
      break
    end
    rows, bytes = rows + entry[2][1], bytes + size_of(entry[2])
    taken[#taken + 1] = entry
  end
  return taken, rows
end

local function append(piece)
  S.total_in = put(BASE .. 'rows', S.total_in, piece)
  S.size = S.size + piece[1]
end

local function room()
  return (S.capacity or math.huge) - occupied()
end

function ops.enqueue(write)
  if S.closed then return fail(write, 'closed') end
  if S.writers == 0 and write.rows <= room() then
    for _, piece in ipairs(write.pieces) do append(piece) end
    return succeed(write)
  end
  local position = 0
  for _, piece in ipairs(write.pieces) do
    position = put(BASE .. 'staged:' .. write.name, position, piece)
  end
  write.pieces, write.enqueued = nil, 0
  wait(write, 'writers')
end

ops.dequeue = begin_read

function kind.take(rows, may_stop)
  return pop(BASE .. 'rows', rows, may_stop)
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

function kind.restore(read)
  S.held, S.size = S.held - read.rows, S.size + read.rows
  for _, entry in ipairs(read.held) do put(BASE .. 'rows', entry[1], entry[2]) end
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
    local entry = result[2] == 'ok' and result[3] and result[3][1]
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

function kind.settle()
  serve_readers()
  while S.writers > 0 and not S.cancelled do
    local write = first('writers')
    local streams = write.rows > (S.capacity or math.huge)
    local rows = math.min(room(), write.rows - write.enqueued)
    if rows < (streams and 1 or write.rows) then return end
    for _, entry in ipairs((pop(BASE .. 'staged:' .. write.name, rows))) do append(entry[2]) end
    write.enqueued = write.enqueued + rows
    if write.enqueued == write.rows then succeed(write) else save(write) end
    serve_readers()
  end
end
