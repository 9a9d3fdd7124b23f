-- Who holds a group's ranks. A seat is a granted call, which ends as a lease does. 'seats' has
-- their names by rank, 'left' when each rank last left, and 'losses' {when it had joined, why it
-- failed or false} for the ranks that are missed. `_memory/broadcast/roster.py` has the same rules.
--
-- From calls.lua: find, grant, next_number, succeed, to_wake, upgrade

function ops.member(call)
  local holder = R('HGET', BASE .. 'seats', call.rank)
  if holder then -- the caller asks again, and sees whether that client still ticks or renews
    local client = find(holder).client
    local counts = R('HMGET', META, 'seq:' .. client, 'renewals:' .. client)
    to_wake[client] = true
    return succeed(call, {false, {client, tonumber(counts[1] or 0), tonumber(counts[2] or 0)}})
  end
  upgrade(2)
  R('HSET', BASE .. 'seats', call.rank, call.name)
  S.losses = (S.losses or 0) - R('HEXISTS', BASE .. 'losses', call.rank)
  R('HDEL', BASE .. 'losses', call.rank)
  call.is_seat, call.joined_at, call.rounds_before = true, next_number(), S.total_in
  call.left_before_at = tonumber(R('HGET', BASE .. 'left', call.rank) or 0)
  grant(call, {true, false})
end

local function leave_seat(seat, failure)
  R('HDEL', BASE .. 'seats', seat.rank)
  R('HSET', BASE .. 'left', seat.rank, next_number())
  S.losses = S.losses + 1 - R('HEXISTS', BASE .. 'losses', seat.rank)
  R('HSET', BASE .. 'losses', seat.rank, pack({seat.joined_at, failure}))
end

local function forget_losses_if_all_left()
  if (S.losses or 0) > 0 and R('EXISTS', BASE .. 'seats') == 0 then
    R('DEL', BASE .. 'losses')
    S.losses = 0
  end
end

-- Return {rank, reason} if a call's round cannot be completed.
local function loss_for(call)
  local seat, found = call.seat and find(string.format('%s:%d', call.client, call.seat))
  if call.seat and not seat then return {call.rank, 'it has left'} end
  local losses = (S.losses or 0) > 0 and R('HGETALL', BASE .. 'losses') or {}
  local least = math.huge -- failures come first, and then whoever left first
  for i = 1, #losses, 2 do
    local rank, joined_at, failure = tonumber(losses[i]), unpack(unpack_(losses[i + 1]))
    local is_missed = seat and (seat.left_before_at < joined_at or seat.rounds_before < S.total_in)
    local place = R('HGET', BASE .. 'left', rank) + (failure and 0 or S.order)
    if (failure or is_missed) and place < least then
      least, found = place, {rank, failure or 'it has left'}
    end
  end
  return found
end
