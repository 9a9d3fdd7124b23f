-- Create an object unless it exists, and return what is stored. The client compares.
-- KEYS: meta, and a key that never exists.  ARGV: format, settings, incarnation, first state.
if redis.call('EXISTS', KEYS[1]) == 0 then
  redis.call('HSET', KEYS[1],
    'format', ARGV[1], 'settings', ARGV[2], 'incarnation', ARGV[3], 'state', ARGV[4])
  if ARGV[1] == '2' then redis.call('HSET', KEYS[1], 'state', '', 'state2', ARGV[4]) end
end
return redis.call('HMGET', KEYS[1], 'format', 'settings', 'incarnation', 'state', 'state2')
