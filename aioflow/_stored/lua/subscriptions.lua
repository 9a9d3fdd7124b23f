-- A topic's subscriptions. Each is a queue, and its dead letters are another. To run the queue's
-- rules on one, `within` points S, BASE, ROWS and kind at it. The calls and clients are the topic's.
--
-- 'subscriptions' has their states by id. One that `is_fed` gets what is published: it has `seen`
-- the log up to some position, and takes in the rest whenever it is next looked at. So a publish
-- need not touch them all. Five sorted sets of ids say when one matters:
--
--   limits    the position in the log at which it is full, if publishers then wait
--   backlogs  the length of the log, less its backlog
--   visits    the `news` that it must hear at once: for a waiting reader, or to drop a value
--   timers    when a retry or a linger is next over
--   removed   its id, while it has ended and still has entries
--
-- From arguments.lua: ROOT
-- From empty_state.lua: empty_state
-- From opening.lua: root
-- From calls.lua: first, first_score, has_time, next_number, refer, spend, unfinished
-- From counted.lua: is_behind
-- From rows.lua: ROWS
-- From queue.lua: room
-- From buried.lua: take_in_buried
-- From log.lua: field_of, is_run, release_later, release_some, run_of

local INDEXES = {'limits', 'backlogs', 'visits', 'timers', 'removed'}
local ENDED, BROKEN = 2 ^ 50, 2 ^ 50 + 1
local ENTRIES_TO_FREE, VALUES_TO_FREE, MS_BETWEEN_SLICES = 500, 1000, 20

kind.define_retries()
local queue_rules = kind
kind = {} -- from here on, the topic's own

local states = {} -- by id, those that this tick has looked at
local new_scores = {} -- by id, until they are in the indexes

local function has_ended()
  return root.closed and root.writers == 0
end

-- A number that grows with each value, and then with the end of the topic.
local function news()
  return not has_ended() and root.total_in or root.reason and BROKEN or ENDED
end

-- Take a step on a subscription or on its dead letters.
local function on_queue(state, base, step, ...)
  local outer_state, outer_base, outer_rules, was_behind = S, BASE, kind, is_behind
  S, BASE, ROWS, kind, is_behind = state, base, base .. 'rows', queue_rules, false
  step(...)
  S, BASE, ROWS, kind, is_behind = outer_state, outer_base, outer_base .. 'rows', outer_rules, was_behind
end

-- From here to `attend`, S is a subscription or its dead letters.

-- A removed one is empty at once, and its readers wait for no lease. Its values are freed later.
local function discard()
  S.has_leftovers = S.has_leftovers or S.size + (S.retrying or 0) > 0
  S.closed, S.size, S.retrying, S.unawaited = true, 0, 0, S.held
end

-- Let go of up to so many of its entries, and return how many more there is time for.
local function free_leftovers(entries)
  for _, key in ipairs({ROWS, BASE .. 'retrying'}) do
    while entries > 0 do
      local packed = R('ZPOPMIN', key)[1]
      if not packed then break end
      local piece = unpack_(packed)[2]
      if is_run(piece) then release_later(piece) else refer(piece, -1) end
      entries = entries - 1
    end
  end
  S.has_leftovers = entries == 0
  return entries
end

local function settle_queue()
  if S.is_removed then discard() end
  kind.settle()
end

local function take_in_news()
  local rows, dropped_before = root.total_in - S.seen, S.dropped or 0
  if rows > 0 then
    kind.admit({{0, run_of(S.seen, rows)}}, rows)
    S.seen = root.total_in
    if S.overflow then root.dropped = (root.dropped or 0) + (S.dropped or 0) - dropped_before end
  end
  if has_ended() then S.closed, S.reason = true, S.reason or root.reason end
end

local function linger_ends()
  local ripe_at = S.readers > 0 and first('readers').ripe_at
  return ripe_at and ripe_at > now and ripe_at or math.huge
end

local function next_visit()
  if unfinished then return 0 end
  if not S.is_fed or S.reason then return nil end
  if S.closed then return BROKEN end
  if S.readers > 0 then return S.seen + 1 end
  return S.overflow and S.capacity and S.seen + math.max(0, room()) + 1 or ENDED
end

local function scores(id, letters_timer)
  local timer = math.min(kind.next_deadline(), linger_ends(), letters_timer)
  return {
    limits = S.is_fed and S.capacity and not S.overflow and S.seen + room() or nil,
    backlogs = S.is_fed and S.seen - S.size or nil,
    visits = next_visit(),
    timers = timer < math.huge and timer or nil,
    removed = (S.has_leftovers or S.letters and S.letters.has_leftovers) and id or nil,
  }
end

-- Bring its dead letters up to date, and take any step on them. Return when a linger there ends.
local function on_letters(step, ...)
  local subscription, base, timer = S, BASE, math.huge
  S.letters = S.letters or empty_state()
  S.letters.is_removed = S.is_removed
  on_queue(S.letters, base .. 'dead:letters:', function(...)
    take_in_buried(base, subscription)
    if step then
      settle_queue()
      step(...)
    end
    settle_queue()
    timer = linger_ends()
  end, ...)
  return timer
end

local function attend(id, is_first_look, on_its_letters, step, ...)
  if is_first_look then kind.expire() end
  if S.is_fed then take_in_news() end
  settle_queue()
  if step and not on_its_letters then
    step(...)
    settle_queue()
  end
  if S.is_fed and (S.is_removed or S.closed and not has_ended()) then
    S.is_fed, root.subscriptions = nil, root.subscriptions - 1
  end
  local has_letters = on_its_letters or S.letters or S.dead
  new_scores[id] = scores(id, has_letters and on_letters(on_its_letters and step, ...) or math.huge)
end

local function base_of(id)
  return string.format('%ssubscription:%d:', ROOT, id)
end

-- Bring the subscription that a call names up to date, and take any step on it or on its `letters`.
-- One that no longer exists is like one that was just removed.
local function within(call, step, ...)
  local id = call.subscription
  local is_first_look = not states[id]
  if is_first_look then
    local packed = R('HGET', ROOT .. 'subscriptions', field_of(id))
    states[id] = packed and unpack_(packed) or empty_state()
    if not packed then states[id].is_removed = true end
  end
  on_queue(states[id], base_of(id), attend, id, is_first_look, call.letters, step, ...)
end

local function add_subscription(state)
  local id = next_number()
  states[id], state.seen, state.is_fed = state, root.total_in, true
  root.subscriptions = (root.subscriptions or 0) + 1
  within({subscription = id})
  return id
end

local function remove_subscription(id)
  within({subscription = id}, function() S.is_removed = true end)
end

local function update_indexes()
  for id, new in pairs(new_scores) do
    local old = states[id].scores or {}
    for _, index in ipairs(INDEXES) do
      if new[index] and new[index] ~= old[index] then
        R('ZADD', ROOT .. index, new[index], field_of(id))
      elseif old[index] and not new[index] then
        R('ZREM', ROOT .. index, field_of(id))
      end
    end
    if new.removed then root.free_at = root.free_at or now end
    states[id].scores, new_scores[id] = new, nil
  end
end

-- Look at a slice of the subscriptions whose score in an index has been reached.
local function visit(index, reached)
  repeat
    update_indexes()
    local ids = R('ZRANGE', ROOT .. index, 0, reached, 'BYSCORE', 'LIMIT', 0, 100)
    for _, id in ipairs(ids) do
      if unfinished or not has_time() then return end
      within({subscription = tonumber(id)})
      spend(2)
    end
  until #ids < 100
end

local last_told = not root.is_unfinished and news()

local function tell_news()
  if last_told == news() then return end
  visit('visits', news())
  last_told = not unfinished and news()
end

-- Nobody waits for this, so it comes last in a tick, and leaves the store time for others.
local function free_removed()
  update_indexes()
  if not root.free_at or root.free_at > now then return end
  local entries = ENTRIES_TO_FREE
  local function free()
    if S.has_leftovers and entries > 0 then entries = free_leftovers(entries) end
  end
  local id = first_score('removed')
  while id and entries > 0 do
    within({subscription = id}, free)
    if states[id].letters then within({subscription = id, letters = true}, free) end
    update_indexes()
    id, entries = first_score('removed'), entries - 3
  end
  local is_done = release_some(VALUES_TO_FREE) and not id
  root.free_at = not is_done and now + MS_BETWEEN_SLICES or nil
end

local function is_in_use(state)
  return state and state.held + state.readers + (state.joiners or 0) > 0
end

local function save_subscriptions()
  update_indexes()
  for id, state in pairs(states) do
    if not state.is_removed or next(state.scores) or is_in_use(state) or is_in_use(state.letters) then
      R('HSET', ROOT .. 'subscriptions', field_of(id), pack(state))
    else
      R('HDEL', ROOT .. 'subscriptions', field_of(id))
      if state.letters then R('UNLINK', base_of(id) .. 'dead:letters:finished') end
    end
  end
end
