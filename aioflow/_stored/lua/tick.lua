-- The rest of a client's turn: drop dead clients, apply its operations, and wake others.
--
-- From arguments.lua: grace, operations, seq
-- From opening.lua: after_outage, answer, deliver_mail, next_operation
-- From calls.lua: adopt, cancel, due, early_grants, fail, find, finish, has_time, mail_is_left,
--   soonest, spend, time_is_up, to_wake, unfinished, unsaved, upgrade, wake_everyone, with_call
-- From clients.lua: define_clients, leaving
-- From control.lua: define_control
-- From holds.lua: define_holds, next_hold_end

-- Redis runs a script from the top each time, and defining functions is half of a tick's cost. So
-- those that most ticks do without are defined on first use.
local defined

local function rare()
  if not defined then
    defined = {}
    define_clients(defined)
    define_control(defined)
    define_holds(defined)
    if kind.define_retries then kind.define_retries() end
  end
  return defined
end

local function begin(call)
  call.client, call.name = me, string.format('%s:%d', me, call.id)
  if call.pieces and not adopt(call) then
    call.pieces = nil
    return fail(call, 'full')
  end
  if call.format then upgrade(call.format) end
  if not ops[call.op] then rare() end
  ops[call.op](call)
  if call.now then time_is_up(call) end
end

local function follow_up(call, what, failure, positions)
  if positions then call = rare().part_of(call, positions) end
  if what == 'ack' then
    finish(call, true)
  elseif what == 'expire' then
    time_is_up(call)
  elseif not call.committed then -- a collective's result stays until it is acknowledged
    cancel(call, failure)
  end
end

-- An operation is a new call, or {what, id, failure, positions} about an earlier one.
local function apply(op)
  if op.op then return with_call(begin, op) end
  local call = find(string.format('%s:%d', me, op[2]))
  if call then with_call(follow_up, call, op[1], op[3], op[4]) end
end

-- A newcomer cannot tell an outage from idleness, unless the server has just started.
if after_outage and (seq > 1 or operations[1].restarted) then rare().extend_every_life() end
-- Before anything expires, so that a newcomer hears of what fell due while nobody was connected.
if seq == 1 and operations[1].listens then R('SADD', BASE .. 'listeners', me) end

-- While this client's mail is still there, to show which grants it has yet to hear of.
if next_hold_end() <= now then rare().end_overdue_leases() end
deliver_mail()
if mail_is_left then due(now) end

if seq == 1 or now >= S.reap_at then rare().drop_dead_clients() end
due(S.reap_at)
if kind.expire then kind.expire() end
if S.closed then rare().go_on_closing() end
kind.settle()
while S.has_late and not unfinished and has_time() do
  local name = R('LPOP', BASE .. 'late')
  local call = name and find(name)
  if not name then S.has_late = nil end
  spend(1)
  if call then
    with_call(time_is_up, call)
    kind.settle()
  end
end
for i = next_operation, #operations do
  apply(operations[i])
  kind.settle()
end
if leaving then
  rare().forget_client(me)
  if kind.client_left then kind.client_left() end
  -- Someone else must take over this client's timer for the next expiry or slice.
  local heir = R('SRANDMEMBER', BASE .. 'listeners') or R('ZRANGE', BASE .. 'clients', -1, -1)[1]
  if heir and (S.deadline or unfinished) then to_wake[heir] = true end
  if S.timekeeper == me then S.timekeeper = heir end
end

if kind.finish_tick then kind.finish_tick() end

-- Any client may block or die, so all have a timer for S.deadline, and are woken if it moves closer.
-- Where deadlines come thick and fast, only the client that last moved it ticks for each.
local hold_end = next_hold_end()
if hold_end == math.huge then S.has_holds = nil end
local deadline = math.min(hold_end, kind.next_deadline and kind.next_deadline() or math.huge)
if deadline < (S.deadline or math.huge) then wake_everyone() end
if deadline < (S.deadline or math.huge) or (S.deadline or math.huge) <= now then
  S.deadline = deadline < math.huge and deadline or nil
  S.timekeeper = S.deadline and me
end
if S.deadline then due(S.timekeeper == me and S.deadline or math.max(S.deadline, now + 50)) end

for name, call in pairs(unsaved) do R('HSET', BASE .. 'calls', name, pack(call)) end
to_wake[me] = nil
for client in pairs(to_wake) do
  redis.pcall('SPUBLISH', BASE .. 'wake:' .. client, early_grants[client] or '')
end

-- A copy under a key that the client knows lets it fetch a blob in the same round trip.
local blob, chunk
if kind.preview and not leaving and not redis.has_no_previews then blob, chunk = kind.preview() end
if blob and R('COPY', chunk, BASE .. 'preview:' .. me, 'REPLACE') == 1 then
  R('PEXPIRE', BASE .. 'preview:' .. me, grace)
else
  blob = false
end

return answer(soonest, blob, leaving)
