-- Create an object unless it exists, and return what is stored. The client compares.
-- KEYS: meta, and a key that never exists.  ARGV: format, settings, incarnation, first state.
if redis.call('EXISTS', KEYS[1]) == 0 then
  redis.call('HSET', KEYS[1], 'format', ARGV[1], 'settings', ARGV[2], 'incarnation', ARGV[3])
  local states, format = {'state', 'state2', 'state3'}, tonumber(ARGV[1])
  for i = 1, format do redis.call('HSET', KEYS[1], states[i], i == format and ARGV[4] or '') end
end
return redis.call('HMGET', KEYS[1],
  'format', 'settings', 'incarnation', 'state', 'state2', 'state3')
