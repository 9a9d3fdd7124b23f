-- The start of every tick: refuse it or answer a repeat, read the state, and renew the client's life.
-- A tick returns an `Answer`, packed, or a `Rejection`: see messages.py.
--
-- From arguments.lua: grace, idle, incarnation, seq

local meta = R('HMGET', META, 'incarnation', 'state', 'seq:' .. me, 'state2', 'state3')
if meta[1] ~= incarnation then return 1 end
if not meta[3] and seq > 1 then return 2 end
local last = tonumber(meta[3] or 0)
if seq == last then return R('HGET', META, 'reply:' .. me) end
if seq ~= last + 1 then return 3 end

local time = R('TIME')
local format = meta[5] and 3 or meta[4] and 2 or 1
local S = unpack_(meta[5] or meta[4] or meta[2]) -- the object's settings and counters
local root = S -- it stays, as ROOT does
local now = time[1] * 1000 + time[2] / 1000 -- the server's clock, in ms
-- A long gap between ticks suggests that the server was away. The time that this client let pass
-- by itself does not count, or one whose loop often blocks would keep dead clients alive.
local after_outage = now - S.last_tick - idle > grace / 4
S.last_tick = now
R('ZADD', BASE .. 'clients', string.format('%d', math.floor(now + grace)), me)
S.reap_at = math.min(S.reap_at or now, now + grace)

local mail = R('LRANGE', BASE .. 'mail:' .. me, 0, 999)
local results, next_operation = {}, 1

local function deliver_mail()
  if mail[1] then R('LTRIM', BASE .. 'mail:' .. me, #mail, -1) end
  for i, packed in ipairs(mail) do results[i] = unpack_(packed) end
  mail = {}
end

-- The end of every tick: store the state, and the reply for a repeat unless the client has left.
local function answer(tick_again_at, preview, has_left)
  local has_keys = S.size + S.incomplete + S.writers > 0
  local due_ms = math.ceil(tick_again_at - now)
  local reply = pack({results, due_ms, preview, S.closed, S.reason, has_keys, now})
  local state = format == 1 and 'state' or format == 2 and 'state2' or 'state3'
  if has_left then
    R('HSET', META, state, pack(S))
  else
    R('HSET', META, state, pack(S), 'seq:' .. me, string.format('%d', seq), 'reply:' .. me, reply)
  end
  return reply
end
