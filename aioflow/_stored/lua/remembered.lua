-- remember_ms: 'remembered' holds keys, by when they are forgotten.

local function remember(key)
  if S.remember then R('ZADD', BASE .. 'remembered', now + S.remember, key) end
end

local function is_remembered(key)
  return S.remember and tonumber(R('ZSCORE', BASE .. 'remembered', key) or 0) > now
end

-- Remove a slice of the keys whose time is up, and return them.
local function forget_old_keys(most)
  local keys = S.remember and R('ZRANGE', BASE .. 'remembered', 0, now, 'BYSCORE', 'LIMIT', 0, most) or {}
  for _, key in ipairs(keys) do R('ZREM', BASE .. 'remembered', key) end
  return keys
end
