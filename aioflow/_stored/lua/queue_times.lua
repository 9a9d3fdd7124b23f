-- What time does to a queue: delays end, elements expire, keys are forgotten, and ages grow.
--
-- From arguments.lua: operations
-- From opening.lua: root
-- From calls.lua: due, first_score, is_stale, now_due
-- From rows.lua: ROWS, drop, place
-- From queue.lua: is_drained
-- From remembered.lua: forget_old_keys

-- 'arrivals' dates the entries that have no date of their own, to a second. It holds positions, each
-- with the time at which it was the next to be given. Those that the readers have passed are kept
-- for a while, for elements that come back.
local function note_arrivals()
  local key = BASE .. 'arrivals'
  S.noted_at = math.floor(now)
  R('ZADD', key, S.noted_at, string.format('%d', S.total_in))
  local head = first_score('rows')
  local kept_ms = S.held + (S.retrying or 0) > 0 and 10 * 60 * 1000 or 0
  local old = R('ZRANGE', key, 0, now - kept_ms, 'BYSCORE', 'LIMIT', 0, 100)
  for i = 2, #old do
    if head and tonumber(old[i]) > head then break end
    R('ZREM', key, old[i - 1])
  end
end

function kind.client_left()
  if is_drained(S) then
    R('UNLINK', BASE .. 'arrivals')
    S.noted_at = nil
  end
end

-- A tick forgets more keys than it can bring.
local function keys_in_this_tick()
  local count = 0
  for _, op in ipairs(operations) do count = count + (op.keys and #op.keys or 0) end
  return count
end

function kind.expire()
  local needs_arrivals = S == root and not (S.ttl or S.is_ranked)
  if needs_arrivals and math.abs(now - (S.noted_at or 0)) >= 1000 then note_arrivals() end
  for _, packed in ipairs((S.retrying or 0) > 0 and now_due('retrying') or {}) do
    local entry = unpack_(packed)
    R('ZREM', BASE .. 'retrying', packed)
    S.retrying = S.retrying - entry[2][1]
    place(entry)
  end
  if S.ttl then
    for _, packed in ipairs(now_due('dated', S.ttl)) do
      local entry = unpack_(packed)
      R('ZREM', BASE .. 'dated', packed)
      R('ZREM', ROWS, packed)
      S.size = S.size - entry[2][1]
      drop(entry)
    end
  end
  -- Until all are taken in, a reader could get the wrong element or an expired one, and a write
  -- be dropped for the sake of one that has expired.
  kind.is_paused = S.is_dated and is_stale
  if S.remember then
    local most = 1000 + keys_in_this_tick()
    if #forget_old_keys(most) == most then due(now) end
  end
end

function kind.next_deadline()
  local delay_ends = (S.retrying or 0) > 0 and first_score('retrying') or math.huge
  return S.ttl and S.size > 0 and math.min(delay_ends, first_score('dated') + S.ttl) or delay_ends
end
