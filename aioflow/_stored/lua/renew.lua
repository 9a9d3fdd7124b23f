-- Keep a client alive whose loop is blocked. One that was dropped stays dropped.
-- KEYS: meta, and a key that never exists.  ARGV: incarnation, client, for how many ms.
if redis.call('HEXISTS', KEYS[1], 'seq:' .. ARGV[2]) == 1 then
  local time = redis.call('TIME')
  local alive_until = string.format('%d', math.floor(time[1] * 1000 + time[2] / 1000 + ARGV[3]))
  local clients = string.sub(KEYS[1], 1, -5) .. ARGV[1] .. ':clients'
  redis.call('ZADD', clients, 'XX', 'GT', alive_until, ARGV[2])
  redis.call('HINCRBY', KEYS[1], 'renewals:' .. ARGV[2], 1)
end
