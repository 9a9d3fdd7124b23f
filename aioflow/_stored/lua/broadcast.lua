-- The broadcast group. 'rounds' holds, for each key, the names of the round's `members`, of
-- callers that came `early` for the next, and the `shares` of receivers that were cancelled.
--
-- A small value comes with its sender. For a large one, the sender of a full round is asked to
-- 'share' it in memory or to 'upload' it. Receivers are asked to 'map' shared memory, and the
-- round commits only once all have, so that no value depends on its sender staying alive.
--
-- In a collective round every member brings a value, in either way, and gets them all. 'gathered'
-- holds their list once, and 'gathered-for' how many members have yet to acknowledge it. The list
-- ends in `true` if all can reduce it by slices. They then gather the `slices_of` it in a round of
-- their own, which the totals leave out.
--
-- From calls.lua: fail, find, grant, next_number, refer, release, save, succeed, tell, wait
-- From members.lua: forget_losses_if_all_left, leave_seat, loss_for

local rounds, changed, is_stored = {}, {}, {}

local function round_of(key)
  if not rounds[key] then
    local packed = R('HGET', BASE .. 'rounds', key)
    rounds[key] = packed and unpack_(packed) or {members = {}, early = {}, shares = {}, late = 0}
    is_stored[key] = packed and true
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

local function is_receiver(call)
  return not call.sends and not call.operation
end

local function is_sender(call)
  return call.sends
end

local function first_that(test, calls)
  for _, call in ipairs(calls) do
    if test(call) then return call end
  end
end

local function mismatch(one, other)
  for _, fact in ipairs({'dtype', 'shape'}) do
    if one[fact] and other[fact] and one[fact] ~= other[fact] then
      return 'one member has ' .. fact .. ' ' .. one[fact] .. ', and another ' .. other[fact]
    end
  end
end

local function sum_up(summary, member)
  summary.count, summary.last = summary.count + 1, member.name
  summary.operation = member.operation or 'broadcast'
  summary.has_sender = summary.has_sender or member.sends
  summary.overdue = summary.overdue or member.overdue
  for fact, value in pairs(member.facts) do summary.facts[fact] = value end
  if member.operation then summary.ranks[tostring(member.rank)] = true end
end

-- What the members have in common, so that a newcomer need not load them all. It is made afresh
-- once one has left, or a format 1 client has changed them.
local function summary_of(round)
  local summary, members = round.summary, round.members
  if not summary or summary.count ~= #members or summary.last ~= members[#members] then
    summary = {count = 0, facts = {}, ranks = {}}
    for _, member in ipairs(calls_in(members)) do sum_up(summary, member) end
    round.summary = summary
  end
  return summary
end

local function objection(summary, new)
  local operation = new.operation or 'broadcast'
  if summary.count > 0 and summary.operation ~= operation then
    return 'one member called ' .. summary.operation .. ', and another ' .. operation
  end
  if new.operation and summary.ranks[tostring(new.rank)] then return 'one rank contributes twice' end
  if summary.has_sender and new.sends then return 'it has a second sender' end
  if not summary.has_sender and is_receiver(new) and summary.count + 1 == S.group_size then
    return 'all ' .. S.group_size .. ' members called recv, so it has no sender'
  end
  return mismatch(summary.facts, new.facts)
end

-- Return the members, and empty the round at once, which spares a search for each.
local function disband(round)
  local members = calls_in(round.members)
  round.members = {}
  return members
end

local function let_in(round)
  local summary, new = summary_of(round), find(table.remove(round.early, 1))
  if round.late == 0 then
    round.failure = objection(summary, new)
    if round.failure then round.late = S.group_size end
  end
  table.insert(round.members, new.name)
  sum_up(summary, new)
  if round.late > 0 then
    for _, member in ipairs(disband(round)) do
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

local function owes_an_answer(call)
  local asked = call.asked or ''
  if string.sub(asked, 1, 3) == 'map' then return call.host and call.mapped ~= string.sub(asked, 4) end
  if asked == '' or call.pieces[1] then return false end
  return asked == 'upload' or not call.segment
end

local function try_broadcast(round, members)
  local sender, near, mapped = first_that(is_sender, members), true, true
  local piece = sender.pieces[1]
  for _, member in ipairs(members) do
    near = near and sender.host and member.host == sender.host
    mapped = mapped and (member.sends or (sender.segment and member.mapped == sender.segment))
  end
  if piece or mapped then
    S.total_in, S.size = S.total_in + 1, S.size + S.group_size - 1
    refer(piece, S.group_size - 2)
    round.members = {}
    succeed(sender)
    for _, member in ipairs(members) do
      if not member.sends then grant(member, {piece or false, sender.facts, sender.hint}) end
    end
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

local function is_on_0_2(member)
  return not member.after_0_2
end

local function commit_collective(round, members)
  local sources, id = {}, next_number()
  for _, member in ipairs(members) do sources[member.rank + 1] = member.pieces[1] or member.segment end
  if not first_that(is_on_0_2, members) then table.insert(sources, true) end
  R('HSET', BASE .. 'gathered', id, pack(sources))
  R('HSET', BASE .. 'gathered-for', id, #members)
  if not members[1].slices_of then S.total_in = S.total_in + 1 end
  S.size, round.members = S.size + #members, {}
  for _, member in ipairs(members) do
    member.committed, member.pieces = true, nil
    grant(member, id, true)
  end
end

local function try_collective(round, members)
  local in_memory, addresses, near = {}, {}, true
  for _, member in ipairs(members) do
    near = near and member.host and member.host == members[1].host
    if not member.pieces[1] then
      table.insert(in_memory, member)
      table.insert(addresses, member.segment)
    end
  end
  local all = table.concat(addresses, ',')
  local function has_yet_to_map(member) return member.mapped ~= all end
  if in_memory[1] and not near then
    for _, member in ipairs(in_memory) do ask(member, 'upload') end
  elseif in_memory[1] and first_that(has_yet_to_map, members) then
    for _, member in ipairs(members) do ask(member, 'map', all) end
  else
    commit_collective(round, members)
  end
end

-- Look at a full round again only once all that were asked something have answered.
local function try_commit(round)
  local summary = summary_of(round)
  while (summary.answered or summary.count) < summary.count do
    if owes_an_answer(find(round.members[summary.answered + 1])) then return end
    summary.answered = summary.answered + 1
  end
  summary.answered = 0
  local try = summary.operation == 'broadcast' and try_broadcast or try_collective
  try(round, calls_in(round.members))
end

local function time_out(call, round)
  fail(call, 'late', {#round.members, not call.operation and (summary_of(round).has_sender and 1 or 0)})
end

local function review(round)
  while round.shares[1] do
    local read = first_that(is_receiver, calls_in(round.members, round.early))
    if not read then break end
    local why = mismatch(round.shares[1][2], read.facts)
    if why then fail(read, 'round', why) else grant(read, table.remove(round.shares, 1)) end
  end
  local everyone = S.closed and calls_in(round.members, round.early) or {}
  if not first_that(is_sender, everyone) then
    for _, read in ipairs(everyone) do fail(read, 'end') end
  end
  for _, call in ipairs(calls_in(round.one_left and round.members or {}, round.early)) do
    local loss = loss_for(call)
    if loss then
      round.late = 0 -- not all of a failed round's members will come now
      fail(call, 'lost', loss)
    end
  end
  round.one_left = nil
  while round.early[1] and #round.members < S.group_size do let_in(round) end
  if #round.members == S.group_size then return try_commit(round) end
  if summary_of(round).overdue then
    for _, member in ipairs(calls_in(round.members)) do
      if member.overdue then time_out(member, round) end
    end
  end
end

function kind.settle()
  while next(changed) do
    local key = next(changed)
    local round = rounds[key]
    changed[key] = nil
    review(round)
    local is_open = round.members[1] or round.early[1] or round.shares[1] or round.late > 0
    if is_open then R('HSET', BASE .. 'rounds', key, pack(round)) else R('HDEL', BASE .. 'rounds', key) end
    S.incomplete = S.incomplete + (is_open and 1 or 0) - (is_stored[key] and 1 or 0)
    is_stored[key] = is_open
  end
  forget_losses_if_all_left()
end

function ops.join(call)
  if call.sends and S.closed then return fail(call, 'closed') end
  if call.slices_of and tonumber(R('HGET', BASE .. 'gathered-for', call.slices_of) or 0) < S.group_size then
    return fail(call, 'late') -- another member has gone on without them
  end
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
  local round = round_of(call.key)
  for _, name in ipairs(#round.members == S.group_size and round.members or {}) do
    if name == call.name then
      call.overdue = true
      return save(call)
    end
  end
  time_out(call, round)
end

function kind.left(call)
  local round = round_of(call.key)
  for _, names in ipairs({round.members, round.early}) do
    for place, name in ipairs(names) do
      if name == call.name then return table.remove(names, place) end
    end
  end
end

local function vacate(seat, failure)
  leave_seat(seat, failure)
  for _, key in ipairs(R('HKEYS', BASE .. 'rounds')) do round_of(key).one_left = true end
end

local function release_gathered(id)
  S.size = S.size - 1
  if R('HINCRBY', BASE .. 'gathered-for', id, -1) > 0 then return end
  for _, source in ipairs(unpack_(R('HGET', BASE .. 'gathered', id))) do
    if type(source) == 'table' then refer(source, -1) end
  end
  R('HDEL', BASE .. 'gathered', id)
  R('HDEL', BASE .. 'gathered-for', id)
end

function kind.acknowledge(read)
  if read.is_seat then return vacate(read, false) end
  if not read.slices_of then S.total_out = S.total_out + 1 end
  if read.operation then return release_gathered(read.held) end
  S.size = S.size - 1
  refer(read.held[1], -1)
end

function kind.restore(read, failure)
  if read.is_seat then
    vacate(read, failure or 'it was cancelled, or its client left')
  elseif read.operation then
    release_gathered(read.held)
  elseif read.held[1] then
    table.insert(round_of(read.key).shares, 1, read.held)
  else
    S.size = S.size - 1
  end
end

function kind.review_on_close(read)
  round_of(read.key)
end
