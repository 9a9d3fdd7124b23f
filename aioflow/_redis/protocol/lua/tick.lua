-- One client's turn: renew its lease, drop dead clients, apply its operations, and wake others.
-- Returns {results, ms until the next tick is due, previewed blob}, packed; or 1 if the object is
-- gone, 2 if the client is unknown, 3 if the server has forgotten ticks that it answered.

local function finish(call, acknowledged)
  forget(call)
  release(call.copies or {})
  if call.id > 0 then -- not an expiry report
    if acknowledged then kind.acknowledge(call) else kind.restore(call) end
  end
end

local function cancel(call)
  if call.line then fail(call, 'withdrawn') else finish(call, false) end
end

local function time_is_up(call)
  if call.line and kind.last_chance then kind.last_chance(call) end
  if call.line and not call.overdue then fail(call, 'late') end
end

local function drop_client(client)
  local prefix, names = client .. ':', R('HKEYS', BASE .. 'calls')
  for name in pairs(unsaved) do names[#names + 1] = name end
  for _, name in ipairs(names) do
    local call = string.sub(name, 1, #prefix) == prefix and find(name)
    if call then cancel(call) end
  end
  R('ZREM', BASE .. 'clients', client)
  R('SREM', BASE .. 'listeners', client)
  R('HDEL', META, 'seq:' .. client, 'reply:' .. client)
  R('DEL', BASE .. 'mail:' .. client, BASE .. 'preview:' .. client)
end

-- After an outage nobody could renew, so everybody gets a whole lease in which to come back.
local function forgive_everyone()
  for _, client in ipairs(R('ZRANGE', BASE .. 'clients', 0, -1)) do
    R('ZADD', BASE .. 'clients', 'GT', now + lease, client)
  end
end

local function reap()
  while true do
    local oldest = R('ZRANGE', BASE .. 'clients', 0, 0, 'WITHSCORES')
    S.reap_at = tonumber(oldest[2])
    if S.reap_at > now then return end
    drop_client(oldest[1])
  end
end

local leaving = false

function ops.hello(call)
  if call.listens then R('SADD', BASE .. 'listeners', me) end
  succeed(call)
end

function ops.leave(call)
  leaving = true
  succeed(call)
end

function ops.statistics(call)
  succeed(call, statistics())
end

function ops.close(call)
  S.closed, S.reason = true, S.reason or call.reason
  if call.cancel then
    S.cancelled = true
    for _, write in ipairs(all('writers')) do fail(write, 'cancelled') end
    if kind.cancelled then kind.cancelled() end
  end
  if kind.closed then kind.closed() end
  succeed(call)
end

-- Acknowledge a grant and answer, for a caller that must know that it was still its own.
function ops.confirm(call)
  local held = find(string.format('%s:%d', me, call.target))
  if held then finish(held, true) end
  succeed(call)
end

-- An operation is a new call, or {what, id} about an earlier one.
local function apply(op)
  if op.op then
    op.client, op.name = me, string.format('%s:%d', me, op.id)
    if op.pieces and not adopt(op) then
      op.pieces = nil
      return fail(op, 'full')
    end
    ops[op.op](op)
    if op.now then time_is_up(op) end
    return
  end
  local call = find(string.format('%s:%d', me, op[2]))
  if not call then return end
  if op[1] == 'ack' then finish(call, true) elseif op[1] == 'cancel' then cancel(call)
  else time_is_up(call) end
end

local meta = R('HMGET', META, 'incarnation', 'state', 'seq:' .. me)
if meta[1] ~= incarnation then return 1 end
if not meta[3] and seq > 1 then return 2 end
local last = tonumber(meta[3] or 0)
if seq == last then return R('HGET', META, 'reply:' .. me) end
if seq ~= last + 1 then return 3 end

local time = R('TIME')
S, now = unpack_(meta[2]), time[1] * 1000 + time[2] / 1000
-- Silence that the client did not choose. One that blocks its own loop must not save the dead.
local after_outage = now - S.last_tick - idle > lease / 4
-- A newcomer cannot tell an outage from idleness, unless the server has just started.
if after_outage and (seq > 1 or operations[1].restarted) then forgive_everyone() end
S.last_tick = now
R('ZADD', BASE .. 'clients', string.format('%d', now + lease), me)
-- Before anything expires, so that a newcomer hears of what fell due while nobody was connected.
if seq == 1 and operations[1].listens then R('SADD', BASE .. 'listeners', me) end

local mail = R('LRANGE', BASE .. 'mail:' .. me, 0, -1)
if mail[1] then R('DEL', BASE .. 'mail:' .. me) end
for i, packed in ipairs(mail) do results[i] = unpack_(packed) end

if seq == 1 or now >= S.reap_at then reap() end
due(S.reap_at)
if kind.expire then kind.expire() end
kind.settle()
for _, op in ipairs(operations) do
  apply(op)
  kind.settle()
end
if leaving then
  drop_client(me)
  kind.settle()
  -- Someone else must take over this client's timer for the next expiry.
  local heir = R('SRANDMEMBER', BASE .. 'listeners') or R('ZRANGE', BASE .. 'clients', -1, -1)[1]
  if heir and S.ttl then to_wake[heir] = true end
end

local deadline = kind.next_deadline and kind.next_deadline()
if deadline then due(tonumber(deadline)) end
for name, call in pairs(unsaved) do R('HSET', BASE .. 'calls', name, pack(call)) end
to_wake[me] = nil
for client in pairs(to_wake) do redis.pcall('SPUBLISH', BASE .. 'wake:' .. client, '') end

-- A copy under a key that the client knows lets it fetch a blob in the same round trip.
local blob, chunk
if kind.preview and not leaving then blob, chunk = kind.preview() end
if blob and R('COPY', chunk, BASE .. 'preview:' .. me, 'REPLACE') == 1 then
  R('PEXPIRE', BASE .. 'preview:' .. me, lease)
else
  blob = false
end

local reply = pack({results, math.ceil(soonest - now), blob})
if leaving then
  R('HSET', META, 'state', pack(S))
else
  R('HSET', META, 'state', pack(S), 'seq:' .. me, string.format('%d', seq), 'reply:' .. me, reply)
end
return reply
