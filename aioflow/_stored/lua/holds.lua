-- Leases with a max_hold. 'holds' has their calls, by when their elements go back.
-- S.has_holds spares the other objects a look at it.
--
-- From calls.lua: find, finish, first_score, has_time, spend, unseen_by, with_call

local function define_holds(rare)
  local HELD_TOO_LONG = 'DeadlineExceededError: a lease was held for longer than its max_hold_ms'

  function rare.end_overdue_leases()
    local unseen = {} -- by client
    while has_time() do
      local name = R('ZRANGE', BASE .. 'holds', 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
      if not name then return end
      local lease = find(name)
      unseen[lease.client] = unseen[lease.client] or unseen_by(lease.client)
      spend(1 + #lease.held / 2)
      with_call(finish, lease, false, not unseen[lease.client][lease.id] and HELD_TOO_LONG)
    end
  end
end

-- Return when the next of them is over.
local function next_hold_end()
  return S.has_holds and first_score('holds') or math.huge
end
