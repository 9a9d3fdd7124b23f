-- Forget an object and tell its clients. Its other keys are now unreachable; the caller deletes
-- them.  KEYS: meta, and a key that never exists.  ARGV: the notice, 'reset' or 'deleted'.
local incarnation = redis.call('HGET', KEYS[1], 'incarnation')
if incarnation then
  local base = string.sub(KEYS[1], 1, -5) .. incarnation .. ':'
  for _, client in ipairs(redis.call('ZRANGE', base .. 'clients', 0, -1)) do
    redis.pcall('SPUBLISH', base .. 'wake:' .. client, ARGV[1])
  end
end
redis.call('DEL', KEYS[1])
