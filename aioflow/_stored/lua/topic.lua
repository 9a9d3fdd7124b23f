-- The calls on a topic itself. 'names' has {id, settings} for each named subscription. An unnamed
-- one is the grant of its `subscribe`, and ends as a lease does.
--
-- From calls.lua: fail, first, first_score, grant, has_time, is_stale, refer, spend, succeed,
--   unfinished, wait
-- From log.lua: append_to_log, free_released_values
-- From subscriptions.lua: add_subscription, free_removed, has_ended, queue_rules,
--   remove_subscription, save_subscriptions, tell_news, update_indexes, visit, within

kind.within, kind.preview = within, queue_rules.preview

local is_lagging = false -- whether subscriptions have yet to hear of what earlier ticks published

local function free_room()
  update_indexes()
  return (first_score('limits') or math.huge) - S.total_in
end

-- A waiting reader may make room, once it has heard the news.
local function room_in_all()
  if is_lagging then return 0 end
  local free = free_room()
  if free > 0 then return free end
  tell_news()
  return free_room()
end

-- Publish as many of a call's values as fit.
local function publish(call, free)
  local count, subscriptions = math.min(#call.pieces, free), S.subscriptions or 0
  for i, piece in ipairs(call.pieces) do
    if i <= count then append_to_log(S.total_in + i - 1, piece, subscriptions) else refer(piece, -1) end
  end
  S.total_in, S.total_out = S.total_in + count, S.total_out + count * subscriptions
  spend(count / 4)
  succeed(call, call.some and count)
end

function ops.enqueue(call)
  if S.closed then return fail(call, 'closed') end
  local free = call.over_capacity and math.huge or S.writers == 0 and room_in_all() or 0
  if free > 0 then return publish(call, free) end
  while #call.pieces > 1 do refer(table.remove(call.pieces), -1) end
  wait(call, 'writers')
end

function ops.subscribe(call)
  local name, state, settings = call.subscription_name, call.state, call.settings
  call.state, call.settings = nil, nil
  local existing = name and R('HGET', BASE .. 'names', name)
  local named = existing and unpack_(existing) or {add_subscription(state), settings}
  if name and not existing then R('HSET', BASE .. 'names', name, pack(named)) end
  grant(call, named)
end

function kind.acknowledge(subscribe)
  if not subscribe.subscription_name then remove_subscription(subscribe.held[1]) end
end

kind.restore = kind.acknowledge

function ops.unsubscribe(call)
  local existing = R('HGET', BASE .. 'names', call.subscription_name)
  if existing then
    R('HDEL', BASE .. 'names', call.subscription_name)
    remove_subscription(unpack_(existing)[1])
  end
  succeed(call, existing and true)
end

-- The longest backlog.
function kind.size()
  tell_news()
  update_indexes()
  return S.total_in - (first_score('backlogs') or S.total_in)
end

function kind.expire()
  if (S.deadline or math.huge) <= now then visit('timers', now) end
  tell_news()
  is_lagging = unfinished
  is_stale = is_stale or unfinished
end

function kind.settle()
  while S.writers > 0 and not S.cancelled and room_in_all() > 0 and has_time() do
    spend(1)
    publish(first('writers'), 1)
  end
  if has_ended() then tell_news() end
end

function kind.finish_tick()
  S.size = kind.size()
  free_removed()
  S.is_unfinished = unfinished or nil
  save_subscriptions()
  free_released_values()
end

function kind.next_deadline()
  return math.min(first_score('timers') or math.huge, S.free_at or math.huge)
end
