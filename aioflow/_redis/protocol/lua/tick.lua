-- One client's turn: note that it lives, drop dead clients, apply its operations, wake others.
-- Returns an `Answer`, packed, or a `Rejection`: see messages.py.

-- A failure is the reason why a lease counts as a failed attempt.
local function finish(call, acknowledged, failure)
  forget(call)
  release(call.copies or {})
  if call.carried then kind.count_carried(call, -call.rows) end
  if call.id > 0 then -- not an expiry report
    if acknowledged then kind.acknowledge(call) else kind.restore(call, failure) end
  end
end

local function cancel(call, failure)
  if call.line then fail(call, 'withdrawn') else finish(call, false, failure) end
end

local function time_is_up(call)
  if call.line and kind.last_chance then kind.last_chance(call) end
  if call.line and not call.overdue then fail(call, 'late') end
end

-- Cancel a slice of a client's calls. Return the next cursor, or nil once there are no more.
local function cancel_calls_of(client, cursor)
  local unseen = {} -- a grant that is still in the mail was never worked on
  for _, packed in ipairs(R('LRANGE', BASE .. 'mail:' .. client, 0, 999)) do
    unseen[unpack_(packed)[1]] = true
  end
  local function visit(name)
    local call = find(name)
    if call and call.client == client then
      spend((call.rows or 0) / 10)
      cancel(call, client ~= me and call.lease and not unseen[call.id] and 'its holder died')
    end
  end
  R('SREM', BASE .. 'listeners', client)
  local new = {}
  for name in pairs(unsaved) do new[#new + 1] = name end
  for _, name in ipairs(new) do visit(name) end
  return scan('calls', cursor or '0', client .. ':*', visit)
end

local function forget_client(client)
  R('ZREM', BASE .. 'clients', client)
  R('HDEL', META, 'seq:' .. client, 'reply:' .. client)
  R('UNLINK', BASE .. 'mail:' .. client, BASE .. 'preview:' .. client)
end

-- After an outage nobody could tick, so everybody gets its whole grace in which to come back.
local function forgive_everyone()
  for _, client in ipairs(R('ZRANGE', BASE .. 'clients', 1, '+inf', 'BYSCORE')) do
    R('ZADD', BASE .. 'clients', 'GT', now + grace, client)
  end
end

-- A client that is half dropped has the score 0, and its ticks are rejected already.
local function drop_dead_clients()
  while true do
    local oldest = R('ZRANGE', BASE .. 'clients', 0, 0, 'WITHSCORES')
    local client = oldest[1]
    S.reap_at = tonumber(oldest[2])
    if S.reap_at > now then return end
    R('HDEL', META, 'seq:' .. client)
    local cursor = cancel_calls_of(client, S.dropping and S.dropping[client])
    S.dropping = cursor and {[client] = cursor}
    if cursor then return R('ZADD', BASE .. 'clients', 0, client) end
    forget_client(client)
  end
end

-- Do a slice of what a close has left to do.
local function go_on_closing()
  while S.cancelled and S.writers > 0 and has_time() do fail(first('writers'), 'cancelled') end
  if S.unswept_keys then S.unswept_keys = kind.drop_incomplete(S.unswept_keys) end
  while S.unswept_readers and has_time() do
    local from = string.format('(%d', S.unswept_readers)
    local name = R('ZRANGE', BASE .. 'readers', from, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
    local read = name and find(name)
    S.unswept_readers = read and read.order
    spend(1)
    if read then kind.review_on_close(read) end
  end
end

local leaving = false

function ops.hello(call)
  if call.listens then R('SADD', BASE .. 'listeners', me) end
  succeed(call)
end

function ops.leave(call)
  local cursor = cancel_calls_of(me, call.cursor) or (mail_is_left and '0')
  leaving = not cursor
  succeed_unless(call, cursor)
end

function ops.statistics(call)
  succeed(call, statistics(me))
end

function ops.close(call)
  if not call.cursor then wake_everyone() end
  if not S.closed and kind.review_on_close then S.unswept_readers = 0 end
  if call.cancel and not S.cancelled and kind.drop_incomplete then S.unswept_keys = '0' end
  S.closed, S.cancelled, S.reason = true, S.cancelled or call.cancel or false, S.reason or call.reason or false
  go_on_closing()
  kind.settle()
  succeed_unless(call, unfinished and '')
end

function ops.resize(call)
  upgrade()
  S.capacity, S.resized = call.capacity or nil, true
  if kind.resized then kind.resized() end
  succeed(call)
end

function ops.begin_writer(call)
  if S.writers_expected and S.writers_expected ~= call.of then
    return fail(call, 'count', S.writers_expected)
  end
  upgrade()
  S.writers_expected = call.of
  succeed(call)
end

function ops.finish_writer(call)
  if not S.closed then R('SADD', BASE .. 'finished', call.writer or call.name) end
  if R('SCARD', BASE .. 'finished') < S.writers_expected then return succeed(call) end
  ops.close(call)
end

-- End a lease as a failed attempt.
function ops.fail(call)
  local held = find(string.format('%s:%d', me, call.target))
  if held then finish(held, false, call.reason) end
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
    if op.upgrades then upgrade() end
    ops[op.op](op)
    if op.now then time_is_up(op) end
    return
  end
  local call = find(string.format('%s:%d', me, op[2]))
  if not call then return end
  if op[1] == 'ack' then
    finish(call, true)
  elseif op[1] == 'expire' then
    time_is_up(call)
  elseif not call.committed then -- a collective's result stays until it is acknowledged
    cancel(call)
  end
end

local meta = R('HMGET', META, 'incarnation', 'state', 'seq:' .. me, 'state2')
if meta[1] ~= incarnation then return 1 end
if not meta[3] and seq > 1 then return 2 end
local last = tonumber(meta[3] or 0)
if seq == last then return R('HGET', META, 'reply:' .. me) end
if seq ~= last + 1 then return 3 end

local time = R('TIME')
format = meta[4] and 2 or 1
S, now = unpack_(meta[4] or meta[2]), time[1] * 1000 + time[2] / 1000
-- Silence that the client did not choose. One that blocks its own loop must not save the dead.
local after_outage = now - S.last_tick - idle > grace / 4
-- A newcomer cannot tell an outage from idleness, unless the server has just started.
if after_outage and (seq > 1 or operations[1].restarted) then forgive_everyone() end
S.last_tick = now
R('ZADD', BASE .. 'clients', string.format('%d', now + grace), me)
S.reap_at = math.min(S.reap_at or now, now + grace)
-- Before anything expires, so that a newcomer hears of what fell due while nobody was connected.
if seq == 1 and operations[1].listens then R('SADD', BASE .. 'listeners', me) end

local mail = R('LRANGE', BASE .. 'mail:' .. me, 0, 999)
if mail[1] then R('LTRIM', BASE .. 'mail:' .. me, #mail, -1) end
mail_is_left = #mail == 1000
if mail_is_left then due(now) end
for i, packed in ipairs(mail) do results[i] = unpack_(packed) end

if seq == 1 or now >= S.reap_at then drop_dead_clients() end
due(S.reap_at)
if kind.expire then kind.expire() end
if S.closed then go_on_closing() end
kind.settle()
for _, op in ipairs(operations) do
  apply(op)
  kind.settle()
end
if leaving then
  forget_client(me)
  -- Someone else must take over this client's timer for the next expiry.
  local heir = R('SRANDMEMBER', BASE .. 'listeners') or R('ZRANGE', BASE .. 'clients', -1, -1)[1]
  if heir and (S.ttl or S.retry_after) then to_wake[heir] = true end
end

if kind.finish_tick then kind.finish_tick() end
local deadline = kind.next_deadline and kind.next_deadline()
if deadline then due(tonumber(deadline)) end
for name, call in pairs(unsaved) do R('HSET', BASE .. 'calls', name, pack(call)) end
to_wake[me] = nil
for client in pairs(to_wake) do redis.pcall('SPUBLISH', BASE .. 'wake:' .. client, '') end

-- A copy under a key that the client knows lets it fetch a blob in the same round trip.
local blob, chunk
if kind.preview and not leaving then blob, chunk = kind.preview() end
if blob and R('COPY', chunk, BASE .. 'preview:' .. me, 'REPLACE') == 1 then
  R('PEXPIRE', BASE .. 'preview:' .. me, grace)
else
  blob = false
end

local has_keys = S.size + S.incomplete + S.writers > 0
local reply = pack({results, math.ceil(soonest - now), blob, S.closed, S.reason, has_keys})
local state = format == 2 and 'state2' or 'state'
if leaving then
  R('HSET', META, state, pack(S))
else
  R('HSET', META, state, pack(S), 'seq:' .. me, string.format('%d', seq), 'reply:' .. me, reply)
end
return reply
