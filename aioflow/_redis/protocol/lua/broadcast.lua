-- The broadcast group. 'rounds' holds, for each key, the names of the round's `members`, of
-- callers that came `early` for the next, and the `shares` of receivers that were cancelled.
--
-- A small value comes with its sender. For a large one, the sender of a full round is asked to
-- 'share' it in memory or to 'upload' it. Receivers are asked to 'map' shared memory, and the
-- round commits only once all have, so that no value depends on its sender staying alive.

local rounds, changed = {}, {}

local function round_of(key)
  if not rounds[key] then
    local packed = R('HGET', BASE .. 'rounds', key)
    rounds[key] = packed and unpack_(packed) or {members = {}, early = {}, shares = {}, late = 0}
  end
  changed[key] = true
  return rounds[key]
end

local function calls_in(...)
  local calls = {}
  for _, names in ipairs({...}) do
    for _, name in ipairs(names) do calls[#calls + 1] = find(name) end
  end
  return calls
end

local function with_role(calls, sends)
  for _, call in ipairs(calls) do
    if call.sends == sends then return call end
  end
end

local function mismatch(one, other)
  for _, fact in ipairs({'dtype', 'shape'}) do
    if one[fact] and other[fact] and one[fact] ~= other[fact] then
      return 'one member has ' .. fact .. ' ' .. one[fact] .. ', and another ' .. other[fact]
    end
  end
end

local function objection(members, new)
  local sender = with_role(members, true)
  if sender and new.sends then return 'it has a second sender' end
  if not sender and not new.sends and #members + 1 == S.group_size then
    return 'all ' .. S.group_size .. ' members called recv, so it has no sender'
  end
  for _, member in ipairs(members) do
    local why = mismatch(member.facts, new.facts)
    if why then return why end
  end
end

local function let_in(round)
  local members, new = calls_in(round.members), find(table.remove(round.early, 1))
  if round.late == 0 then
    round.failure = objection(members, new)
    if round.failure then round.late = S.group_size end
  end
  table.insert(round.members, new.name)
  if round.late > 0 then
    for _, member in ipairs(calls_in(round.members)) do
      round.late = round.late - 1
      fail(member, 'round', round.failure)
    end
  end
end

local function ask(call, request, detail)
  if call.asked ~= request .. (detail or '') then
    call.asked = request .. (detail or '')
    save(call)
    tell(call, 'notice', {request, detail or false})
  end
end

local function try_commit(members)
  local sender, near, mapped = with_role(members, true), true, true
  local piece = sender.pieces[1]
  for _, member in ipairs(members) do
    near = near and sender.host and member.host == sender.host
    mapped = mapped and (member.sends or (sender.segment and member.mapped == sender.segment))
  end
  if piece or mapped then
    S.total_in, S.size = S.total_in + 1, S.size + S.group_size - 1
    refer(piece, S.group_size - 2)
    succeed(sender)
    for _, member in ipairs(members) do
      if not member.sends then grant(member, {piece or false, sender.facts, sender.hint}) end
    end
    return true
  elseif not near or sender.asked == 'upload' then
    ask(sender, 'upload')
  elseif not sender.segment then
    ask(sender, 'share')
  else
    for _, member in ipairs(members) do
      if not member.sends then ask(member, 'map', sender.segment) end
    end
  end
end

local function time_out(call, members)
  fail(call, 'late', {#members, with_role(members, true) and true or false})
end

local function review(round)
  while round.shares[1] do
    local read = with_role(calls_in(round.members, round.early), false)
    if not read then break end
    local why = mismatch(round.shares[1][2], read.facts)
    if why then fail(read, 'round', why) else grant(read, table.remove(round.shares, 1)) end
  end
  local everyone = calls_in(round.members, round.early)
  if S.closed and not with_role(everyone, true) then
    for _, read in ipairs(everyone) do fail(read, 'end') end
  end
  while round.early[1] and #round.members < S.group_size do let_in(round) end
  local members = calls_in(round.members)
  if #members == S.group_size then return try_commit(members) end
  for _, member in ipairs(members) do
    if member.overdue then time_out(member, members) end
  end
end

function kind.settle()
  while next(changed) do
    local key = next(changed)
    local round = rounds[key]
    changed[key] = nil
    review(round)
    if round.members[1] or round.early[1] or round.shares[1] or round.late > 0 then
      S.incomplete = S.incomplete + R('HSET', BASE .. 'rounds', key, pack(round))
    else
      S.incomplete = S.incomplete - R('HDEL', BASE .. 'rounds', key)
    end
  end
end

function ops.join(call)
  if call.sends and S.closed then return fail(call, 'closed') end
  wait(call, call.sends and 'writers' or 'readers')
  table.insert(round_of(call.key).early, call.name)
  kind.settle()
end

-- A member's answer to a notice.
function ops.update(update)
  local call = find(string.format('%s:%d', me, update.target))
  if call and call.line then
    for _, field in ipairs({'pieces', 'segment', 'mapped', 'host'}) do
      if update[field] ~= nil then call[field] = update[field] end
    end
    save(call)
    round_of(call.key)
  else
    release(update.pieces or {})
  end
  succeed(update)
end

-- The share of a cancelled receiver that had it in shared memory.
function ops.give_back(call)
  S.size = S.size + 1
  table.insert(round_of(call.key).shares, {call.pieces[1], call.facts, call.hint})
  succeed(call)
end

-- A member of a full round may stay past its deadline for as long as the round stays full.
function kind.last_chance(call)
  local members = calls_in(round_of(call.key).members)
  for _, member in ipairs(#members == S.group_size and members or {}) do
    if member == call then
      call.overdue = true
      return save(call)
    end
  end
  time_out(call, members)
end

function kind.left(call)
  local round = round_of(call.key)
  for _, names in ipairs({round.members, round.early}) do
    for place, name in ipairs(names) do
      if name == call.name then return table.remove(names, place) end
    end
  end
end

function kind.acknowledge(read)
  S.size, S.total_out = S.size - 1, S.total_out + 1
  refer(read.held[1], -1)
end

function kind.restore(read)
  if read.held[1] then table.insert(round_of(read.key).shares, 1, read.held) else S.size = S.size - 1 end
end

function kind.review_on_close(read)
  round_of(read.key)
end
