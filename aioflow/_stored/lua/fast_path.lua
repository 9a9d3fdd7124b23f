-- A queue's fast path. While nobody waits and nothing is due, a small write, a read or lease of
-- one row and its acknowledgement concern nobody else. They are applied here, before the rest of the
-- script has spent half a tick on defining its functions. At any other operation, it takes over.
--
-- From arguments.lua: operations, seq, server_is_full
-- From opening.lua: after_outage, answer, deliver_mail, format, mail, next_operation, results

-- A grant that came with a wake-up is still in the mail when its client follows it up, as by
-- acknowledging it. That is no news.
local has_news = mail[2] or mail[1] and unpack_(mail[1])[1] ~= (operations[1] or {})[2]
local is_due = has_news or after_outage or now >= S.reap_at or (S.retrying or 0) > 0
  or S.has_holds or now >= (S.noted_at or 0) + 1000
local has_options = S.is_dated or S.unique_by or S.overflow
local has_waiters = S.readers + S.writers + (S.joiners or 0) > 0
local newest = operations[#operations] or {}
local moves_batches = newest.blob or (newest.want or 1) > 1

if not (is_due or has_options or has_waiters or moves_batches or server_is_full or S.closed) then
  local function enqueued(write)
    local room = (S.capacity or math.huge) - S.size - S.held
    if write.blob or write.delay or #write.pieces ~= 1 or write.rows > room then return false end
    if (write.format or 1) > format then return false end
    R('ZADD', BASE .. 'rows', string.format('%d', S.total_in), pack({S.total_in, write.pieces[1]}))
    S.total_in, S.size = S.total_in + write.rows, S.size + write.rows
    results[#results + 1] = {write.id, 'ok', write.some and 1 or false}
    return true
  end

  local function dequeued(read)
    if read.want ~= 1 or read.carried or read.max_hold or S.size == 0 then return false end
    local packed = R('ZRANGE', BASE .. 'rows', '0', '0')[1]
    local entry = unpack_(packed)
    if entry[2][1] > 1 or entry[2][3] then return false end -- it must be split, or is in a blob
    R('ZREM', BASE .. 'rows', packed)
    local name = string.format('%s:%d', me, read.id)
    local call = {id = read.id, client = me, name = name, rows = 1, held = {entry}, lease = read.lease}
    if read.lease then call.given_at = now end
    R('HSET', BASE .. 'calls', name, pack(call))
    S.size, S.held = S.size - 1, S.held + 1
    results[#results + 1] = {read.id, 'ok', call.held}
    return true
  end

  local function acknowledged(id)
    local name = string.format('%s:%d', me, id)
    local packed = R('HGET', BASE .. 'calls', name)
    local call = packed and unpack_(packed)
    if not call or call.carried or call.rows ~= 1 or call.held[1][2][3] then return false end
    R('HDEL', BASE .. 'calls', name)
    S.held, S.total_out = S.held - 1, S.total_out + 1
    return true
  end

  local function confirmed(call)
    if not acknowledged(call.target) then return false end
    results[#results + 1] = {call.id, 'ok', false}
    return true
  end

  deliver_mail()
  for _, op in ipairs(operations) do
    local applied = op.op == 'enqueue' and enqueued(op)
      or op.op == 'dequeue' and dequeued(op)
      or op.op == 'confirm' and confirmed(op)
      or op[1] == 'ack' and not op[4] and acknowledged(op[2])
    if not applied then break end
    next_operation = next_operation + 1
  end
  if next_operation > #operations and seq > 1 then return answer(S.reap_at, false) end
end
